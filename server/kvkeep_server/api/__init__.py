"""The HTTP routes. Each turns its body into one request, and one result back into a reply."""
