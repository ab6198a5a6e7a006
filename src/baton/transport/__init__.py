"""Moves messages and pages between processes. Nothing on a socket is pickled."""
