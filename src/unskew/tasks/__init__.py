"""What a model is asked to predict: its loss, its scores and its answers."""
