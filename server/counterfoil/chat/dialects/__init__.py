"""A dialect is one model API's wire format. `base.py` has the interface, and the loop imports nothing else here."""
