"""`tune doctor --deep`: real runs of the built-in trainer on this machine, without Ray."""
