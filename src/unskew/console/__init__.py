"""`unskew console`: pages for a standing site's officer and for an operator, over what the commands call."""
