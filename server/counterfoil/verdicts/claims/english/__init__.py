"""A `ClaimReader` that reads English by grammar rules and word lists. `reader.py` is the way in."""
