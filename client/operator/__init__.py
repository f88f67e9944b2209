"""An operator's side of a standing server: sending it jobs, and getting their results."""
