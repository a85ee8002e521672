"""The process that runs a job: it checks, plans, hands out work and commits."""
