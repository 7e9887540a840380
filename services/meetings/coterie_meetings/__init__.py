"""The meetings service: several agents in one conversation, under a facilitator."""
