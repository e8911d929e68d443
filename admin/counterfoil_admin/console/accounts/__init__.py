"""The page at which a person connects their own accounts at sources."""
