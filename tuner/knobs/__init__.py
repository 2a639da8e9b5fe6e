"""What a knob is, the knobs that all trainers share, and the layout."""
