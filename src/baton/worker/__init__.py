"""A worker without its I/O: each method takes an event and the time, and returns what to do."""
