"""The front end: OpenAI-compatible HTTP, and all that concerns text."""
