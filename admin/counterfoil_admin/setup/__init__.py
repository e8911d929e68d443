"""`init` and `doctor`, which start a config's sources by themselves and need no server."""
