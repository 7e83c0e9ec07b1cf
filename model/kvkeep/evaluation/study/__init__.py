"""`kvkeep study`: the experiment that shows why a text's first positions matter."""
