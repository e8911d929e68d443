"""Contracts, task classes, claims and verdicts. Only `store` and `keeper` do I/O."""
