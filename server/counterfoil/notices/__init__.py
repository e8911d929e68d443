"""Tells people and programs of events, such as a call that waits for approval: `[[notify]]` in the config."""
