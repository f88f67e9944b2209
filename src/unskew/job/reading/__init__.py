"""From the text of a job file to its keys, and what to say of their mistakes."""
