"""Predicts how each layout of workers would serve a workload."""
