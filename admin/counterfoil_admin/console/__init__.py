"""Web pages for operators, and how they sign in."""
