"""A site: the ClientApp, the local training loop, site policy and the dial-out connection."""
