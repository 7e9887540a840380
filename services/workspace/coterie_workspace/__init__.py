"""The workspace service: the files of agents."""
