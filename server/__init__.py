"""The coordinator: the ServerApp, its round loop, reply checks, checkpoints and Grids."""
