"""Checkpoint readers, the hub, and the copies that are derived from a checkpoint."""
