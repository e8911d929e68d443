"""What differs between SQLite and PostgreSQL. Each module here implements `engine.Driver`."""
