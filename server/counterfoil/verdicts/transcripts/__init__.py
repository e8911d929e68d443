"""Conversations as evidence. A reader for each API's format turns its messages into those of `messages.py`."""
