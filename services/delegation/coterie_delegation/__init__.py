"""The delegation service: who may hand work to whom, and where the child runs."""
