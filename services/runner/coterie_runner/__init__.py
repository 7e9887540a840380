"""The runner: the agent loop, the hosts that run it, and their supervisor."""
