"""A policy's `rules`: conditions over a call, which deny it or hold it for approval."""
