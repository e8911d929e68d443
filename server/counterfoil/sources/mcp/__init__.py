"""Sources that are MCP servers, over stdio, Streamable HTTP or legacy SSE."""
