"""Sessions as bytes, for the server's store and for session files. docs/store-format.md describes them."""
