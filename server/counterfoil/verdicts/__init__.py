"""The judge, which decides whether each claim in an answer has a call behind it. Nothing here does I/O."""
