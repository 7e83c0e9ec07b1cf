"""`kvkeep load`: a client that plays many sessions against a server. Nothing here imports torch."""
