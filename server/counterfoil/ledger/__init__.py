"""The tamper-evident ledger over actions, decisions and changes."""
