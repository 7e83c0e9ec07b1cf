"""The terminal chat, the load test and the benchmark: clients of the server or of the library."""
