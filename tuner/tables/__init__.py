"""Tables of runs: a row for each, with its hardware, model, layout and result."""
