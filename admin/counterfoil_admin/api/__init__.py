"""The REST front on the admin operations."""
