"""The `coterie` command, its settings, and the wiring of services into processes."""
