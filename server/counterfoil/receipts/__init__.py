"""Keys, digests, signing and verification."""
