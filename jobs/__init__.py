"""The job, its plan, the executors and the commands."""
