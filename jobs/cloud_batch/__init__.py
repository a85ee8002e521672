"""Runs a job through a cloud's batch service: stage, submit, wait, collect, and again."""
