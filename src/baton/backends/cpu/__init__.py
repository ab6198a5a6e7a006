"""The native backend: C++ kernels, built once per instruction set."""
