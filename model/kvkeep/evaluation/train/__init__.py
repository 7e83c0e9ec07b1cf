"""`kvkeep train`: trains the small character model for the study."""
