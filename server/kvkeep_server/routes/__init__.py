"""The HTTP routes: validation, streaming, errors and cancellation."""
