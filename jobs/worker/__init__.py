"""What a worker process does with a unit: read, preprocess, run the backend, write."""
