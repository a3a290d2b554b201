"""The all-to-all between a router and its workers, and failover within a step."""
