"""The targets of `render`: files from which other systems run a job."""
