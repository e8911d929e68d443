"""The ledger, which shows whether stored actions, decisions and changes have been tampered with.

1. A record gets an entry, with its digest, in the transaction that ends it (`store.py`, `entries.py`).
2. A periodic task seals new entries: it numbers them, chains their digests, and signs a checkpoint (`sealing.py`).
3. An audit compares the records with their entries, and the entries with the checkpoints (`audit.py`).
4. An export writes a period's records as a signed bundle (`export.py`, `bundle.py`), which an auditor checks with only
   the public keys (`bundle_check.py`).

`cuts.py` lets retention drop the chain's older part. `revocation.py` revokes a signing key, except for what a
checkpoint covers.
"""
