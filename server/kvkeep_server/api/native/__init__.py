"""kvkeep's own routes."""
