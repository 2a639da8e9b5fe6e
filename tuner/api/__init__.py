"""What the `tuner` package exports and the command line calls. Nothing here prints."""
