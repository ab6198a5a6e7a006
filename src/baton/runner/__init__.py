"""Runs the steps that the scheduler plans."""
