"""The instruments that know one trainer. Its adapter names them."""
