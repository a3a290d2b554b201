"""`expertd serve`: starts a front end, routers and workers on one host, and keeps them together."""
