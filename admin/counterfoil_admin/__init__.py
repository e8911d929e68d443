"""The web server, the admin API, the console and the command line around the gateway. All of it is internal."""
