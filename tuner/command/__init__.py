"""The user's command: its words, its files, its secrets, and the launch that is made of it."""
