"""Processes and event loops: the wiring around the logic."""
