"""Clients, tokens and operators: the rules for granting them, and their storage.

These functions take a database connection and need no running gateway, so the commands that work on the home directly
follow the same rules as the admin operations.
"""
