"""One adapter for each protocol: its body becomes a `GenerationRequest`, and deltas become its response."""
