"""How each family of models writes its thoughts and its tool calls. `families.py` lists them."""
