"""Reading a config file, ours or an assistant's."""
