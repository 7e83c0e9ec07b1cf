"""Sessions in the server's memory, and the code that loads them from the store and saves them to it."""
