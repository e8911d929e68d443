"""Deletes what has expired. A node runs the jobs in `store.py` from time to time."""
