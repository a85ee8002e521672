"""The local executor: worker processes on this machine's CPUs, with no Ray."""
