"""gRPC between services: serving, calling, and finding the host of a session."""
