"""The database: its tables, its two drivers, and the thread that makes every write."""
