"""The registry: agents, people, providers, and the watch that other services follow."""
