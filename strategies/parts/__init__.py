"""The interchangeable pieces of a method. Each holds its settings and its arithmetic."""
