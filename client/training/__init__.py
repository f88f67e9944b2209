"""What a site computes: local epochs, gradients and the sums of a refit."""
