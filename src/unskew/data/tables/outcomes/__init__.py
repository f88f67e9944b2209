"""A table's outcome: its classes, events, labels or amounts."""
