"""Kits: the certificates and secrets that make a server and its sites one federation."""
