"""The control plane: gRPC servers, channels and authentication, and the messages that they carry."""
