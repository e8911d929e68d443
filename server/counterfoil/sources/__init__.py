"""Sources: the servers and modules where tools really run."""
