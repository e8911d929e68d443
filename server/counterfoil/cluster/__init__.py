"""Which nodes are running, so that a dead one's calls can be recovered."""
