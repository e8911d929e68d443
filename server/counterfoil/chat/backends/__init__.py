"""A backend carries a request to a model, and yields its chunks: over HTTP, or in this process."""
