"""A trained model: its files, its scores, its predictions and its export."""
