"""Writes and tries each reply's grammar in a child process, under limits on time and memory."""
