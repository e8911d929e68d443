"""Tools as advertised: names, policies and schemas."""
