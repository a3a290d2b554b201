"""The data plane: one link between a router and each of its workers."""
