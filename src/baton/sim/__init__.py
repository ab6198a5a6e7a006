"""Drives the product's own router and workers on a virtual clock and network. `python -m baton.sim` runs seeds."""
