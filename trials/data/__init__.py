"""What is trained on. A step's samples are the same under every layout."""
