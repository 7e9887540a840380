"""Adapters for what should be (a key-value store) and what happened (SQL records)."""
