"""The job file: one description of a training run, for a simulation and for real sites alike."""

from unskew.job.job import Job

__all__ = ["Job"]
