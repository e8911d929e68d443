"""Where tools really run, and the tasks that keep them connected."""
