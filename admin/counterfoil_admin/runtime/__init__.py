"""The processes: a single server, the supervisor and workers of `serve --workers`, and the stdio bridge."""
