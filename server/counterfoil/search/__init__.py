"""Tool search: ranking the catalog, and the two tools that are offered in its place."""
