"""How a worker without a checkpoint gets its experts from a router."""
