"""Runs: a run groups an agent's calls for one task, and ends with a verdict."""
