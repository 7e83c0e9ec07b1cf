"""`kvkeep calibrate`: finds how much cache each of a model's KV heads needs."""
