"""The endpoints for programs with a token: the REST API, /admin/mcp, chat completions and monitoring."""
