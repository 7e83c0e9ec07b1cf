"""/v1/responses. A stored response is an exchange of a chat, and has that exchange's id."""
