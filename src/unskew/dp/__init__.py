"""Differential privacy: what a job may release, how much noise that takes, and the door it leaves by."""
