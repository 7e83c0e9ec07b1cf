"""K/V storage and compaction."""
