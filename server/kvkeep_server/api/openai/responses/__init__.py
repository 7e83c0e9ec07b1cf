"""/v1/responses. A response is a reply in a session, and its id names both."""
