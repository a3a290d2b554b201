"""The gRPC services of expertd. `make protos` writes the stubs."""
