"""Plain torch, for any device."""
