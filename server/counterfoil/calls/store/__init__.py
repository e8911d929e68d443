"""Calls in SQL, with all that the admission checks remember."""
