"""Tasks whose answer for a row is no vector of numbers, but a mask or a text."""
