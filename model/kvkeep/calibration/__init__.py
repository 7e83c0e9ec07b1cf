"""`kvkeep calibrate`: finds how much of a cache each KV head needs. docs/fade.md has the method."""
