"""Reading calls and reasoning that a model writes into its text, for servers that do not parse them."""
