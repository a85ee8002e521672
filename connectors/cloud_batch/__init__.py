"""The clouds' batch services: submitting a job, finding it again, and reading its output."""
