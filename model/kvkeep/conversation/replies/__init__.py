"""Replies that have a structure: reasoning, tool calls and JSON. They are constrained, and then taken apart."""
