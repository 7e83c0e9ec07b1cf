"""The sessions in memory, and the turns that wait for it or run."""
