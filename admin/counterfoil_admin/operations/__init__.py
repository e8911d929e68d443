"""What an admin can do. These decide; the REST API, /admin/mcp, the console and the CLI only parse and present.

To add an operation, write a function with `@operation(scope)` in the module for its resource, and give it a line in
`ENDPOINTS` in `api/rest.py`. It is then in the REST API, in the OpenAPI document and, under /admin, in /admin/mcp.
"""
