"""`kvkeep compare --task lookups`: questions about tasks that are planted in a user's text."""
