"""Deletes what has expired. A node runs the jobs in `store.py` and `pruning.py` from time to time."""
