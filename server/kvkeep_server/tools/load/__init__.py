"""`kvkeep load`: a load generator that runs many sessions against a server. Nothing here imports torch."""
