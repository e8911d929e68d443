"""Which nodes are running, so that a dead one's calls can be recovered.

A node is one gateway process. On SQLite all nodes share a machine, and a file lock shows that one is alive
(`node_files.py`). On PostgreSQL they need not, so each also renews a lease in the database (`leases.py`).
"""
