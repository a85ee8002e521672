"""The job, its plan, the Ray Data pipeline and the commands."""
