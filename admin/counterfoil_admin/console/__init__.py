"""The web console: pages in front of the admin operations, signing in, and the OAuth consent page."""
