"""A call's statuses, and reading an outcome from a result. Nothing here does I/O."""
