"""The router without its I/O: each method takes an event and returns what to do."""
