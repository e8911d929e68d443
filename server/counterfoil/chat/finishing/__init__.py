"""Steps 5 and 7 of the loop: judging a turn, and ending it."""
