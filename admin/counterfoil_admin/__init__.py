"""The operator's side, and the place where the app is assembled. All of it is internal."""
