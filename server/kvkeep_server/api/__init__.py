"""The HTTP routes, in one folder for each protocol.

A route parses its body into a `Generate`, starts it with `Caller.generate`, and formats the events that come back.
"""
