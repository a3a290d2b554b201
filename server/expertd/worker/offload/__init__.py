"""The expert cache: its eviction policy, and the movers that fill its slots."""
