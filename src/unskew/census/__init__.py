"""How the sites agree on classes, columns and scaling from encrypted sums."""
