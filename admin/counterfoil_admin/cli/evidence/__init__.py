"""The commands for evidence, and for the keys that sign it."""
