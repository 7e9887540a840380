"""Model providers: one adapter for each wire format."""
