"""Object stores and folders. `client` has the API, and each kind of store has a driver."""
