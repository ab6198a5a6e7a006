"""Turns ops into launches of the Triton kernels: their grids, arguments and scratch memory."""
