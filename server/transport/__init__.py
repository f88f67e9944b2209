"""How the server reaches its sites: the three Grids, and gRPC's links."""
