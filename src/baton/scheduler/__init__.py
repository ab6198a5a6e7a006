"""Decides which tokens each step computes. It knows snapshots, but nothing of transfers or roles."""
