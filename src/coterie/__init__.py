"""What Coterie's services and clients share. Programs start from `coterie.client`."""

__version__ = "0.1.0"
