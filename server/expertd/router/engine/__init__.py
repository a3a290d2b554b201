"""Continuous batching: the scheduler, the KV block pool, and the runners that execute a step."""
