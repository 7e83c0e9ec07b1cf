"""Constrains a reply to a grammar, and parses it into reasoning, text and tool calls."""
