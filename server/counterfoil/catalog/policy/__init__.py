"""A tool's policy: its fields, its checks, and what it does to schemas and arguments."""
