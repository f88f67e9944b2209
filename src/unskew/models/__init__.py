"""The networks a job can name, and the weights they start from."""
