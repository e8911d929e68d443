"""The command line. Its modules import what is slow inside their commands, so that it starts quickly."""
