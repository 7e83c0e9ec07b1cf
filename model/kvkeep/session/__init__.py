"""A session's state, the requests on it, and the pure functions that plan its turns."""
