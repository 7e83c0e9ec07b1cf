"""Model architectures, and loading them from their files."""
