"""What an admin can do. Every front calls these."""
