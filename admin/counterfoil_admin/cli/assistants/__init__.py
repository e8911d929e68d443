"""The commands that an assistant runs, and the one that prints its settings."""
