"""Checkpoints, model families and the decoder. Nothing here knows a transport."""
