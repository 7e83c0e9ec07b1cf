"""The server's log: its formats, a line for each request, and errors without the user's text."""
