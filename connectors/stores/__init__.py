"""Object stores and folders. `client` is the way to all of them, and each has a driver."""
