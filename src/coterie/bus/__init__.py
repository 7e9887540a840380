"""Adapters for what moves: broadcasts and work queues."""
