"""Was an id shown to the agent, or did it make it up? Nothing here does I/O."""
