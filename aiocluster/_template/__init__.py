"""A template: loads one generation of the app, then forks and reaps its workers."""
