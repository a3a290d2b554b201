"""Single layers over gRPC: each call of the Open Inference Protocol is answered by its /v2 route."""
