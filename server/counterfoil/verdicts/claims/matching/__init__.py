"""Matches claims to the calls that could have done them."""
