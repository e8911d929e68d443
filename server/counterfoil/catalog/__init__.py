"""The tools that the gateway serves.

`catalog.py` holds them in memory, and `sync.py` keeps that in step with the sources, the config and the database.
`tool.py` builds each from its source's definition and its policy. Only `sync.py` and `store.py` do any I/O.
"""
