"""What every HTTP endpoint shares: the server's URLs, JSON and error responses, and the limits in `[limits]`."""
