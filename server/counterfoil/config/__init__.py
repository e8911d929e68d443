"""Reads a config file: our own, or the MCP file of an assistant such as Claude Code or Cursor.

`loading.py` is where it starts, and `model.py` is what it gives.
"""
