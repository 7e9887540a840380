"""The gateway: HTTP in, gRPC out."""
