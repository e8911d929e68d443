"""Opening, finishing and storing runs."""
