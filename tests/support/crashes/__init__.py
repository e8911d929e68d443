"""Kills the parts of a busy deployment, and judges what came of it. `scripts.crash` and CI both run it."""
