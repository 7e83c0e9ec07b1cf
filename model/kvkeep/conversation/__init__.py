"""A session as messages: rendering, matching a history, and recall. The engine gets only tokens and events."""
