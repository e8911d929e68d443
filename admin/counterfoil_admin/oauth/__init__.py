"""Authentication: the middleware that checks bearer tokens, and the OAuth server that issues them."""
