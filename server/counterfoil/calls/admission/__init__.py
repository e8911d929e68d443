"""Steps 3 and 4 of the call path: the checks that decide whether a call may be sent."""
