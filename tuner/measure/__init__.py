"""How fast each layout is, how sure that is, and what is worth running next."""
