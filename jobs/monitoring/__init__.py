"""What a run tells its user: progress, logs, timings and the summary."""
