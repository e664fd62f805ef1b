"""A worker: starting the app, accepting, draining and exiting."""
