"""The backend for GPUs: PyTorch holds the memory, and Triton kernels compute. On a CPU, PyTorch's own ops do."""
