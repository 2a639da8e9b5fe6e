"""What spreads a plain model over ranks."""
