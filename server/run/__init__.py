"""One run of a job: set-up, the round loop, scoring and checkpoints."""
