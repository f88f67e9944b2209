"""The analysis that trains a model: its set-up, its rounds, its scores and its end."""
