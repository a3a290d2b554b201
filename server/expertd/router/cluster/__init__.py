"""A router's workers: admission, heartbeats, the routing table and rebalancing."""
