"""`expertd serve`: starts a front end, a router and workers on one host, and keeps them together."""
