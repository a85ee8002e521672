"""A seeded simulation of the whole engine, with a fake clock, store, model and endpoint.

The driver, planner, writer, lease, workers and blame rule are the real ones. All of a history runs
in one thread, so its seed decides everything.
"""
