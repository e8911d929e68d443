"""The authorization server, and the gate that checks its tokens."""
