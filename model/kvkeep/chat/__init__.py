"""Messages, chat templates and the parts of a reply. Nothing here knows of sessions or K/V."""
