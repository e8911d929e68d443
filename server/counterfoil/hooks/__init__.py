"""The guard as a hook of a coding assistant: records the calls of a turn, and judges the answer at its end."""
