"""`kvkeep compare`: policies against the full cache, on a user's own texts and chats."""
