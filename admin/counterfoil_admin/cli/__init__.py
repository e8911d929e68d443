"""The `counterfoil` command. A slow import goes inside the command that needs it, so that the others start quickly."""
