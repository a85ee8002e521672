"""The backends that hand a whole corpus to a cloud's batch service."""
