"""Small helpers that know nothing of tools or calls."""
