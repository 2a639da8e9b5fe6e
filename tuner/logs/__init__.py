"""What trainers print: their steps, their memory, and why they failed."""
