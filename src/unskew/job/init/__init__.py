"""What `unskew init` works out from a data file."""
