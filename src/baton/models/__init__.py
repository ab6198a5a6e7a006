"""Finds a checkpoint, reads it and describes it as a graph."""
