"""Sessions, turns and the loop that advances them."""
