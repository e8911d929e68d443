"""Keeps what clients send, and how they send and read, within `[limits]`."""
