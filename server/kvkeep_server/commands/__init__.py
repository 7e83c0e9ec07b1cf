"""One module for each command, holding a function of the same name.

All are imported at each start, so they import torch and other slow packages only inside that function.
"""
