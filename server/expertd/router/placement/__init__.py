"""Which experts go on which worker, and which replica gets a row. Pure functions."""
