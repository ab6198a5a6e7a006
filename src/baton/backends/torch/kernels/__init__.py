"""Triton kernels. No bit of a row's result depends on the other rows of its step.

Sums run over fixed tiles and fixed splits, anchored at absolute positions. A small step computes its splits side by
side and a large one computes them in turn, and both add them up in the same order.
"""
