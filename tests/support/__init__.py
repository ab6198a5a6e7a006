"""With BATON_TEST_GPU=1, the Triton kernels are tested on a GPU. Otherwise they are interpreted."""

import os

ON_GPU = os.environ.get("BATON_TEST_GPU") == "1"
DEVICE = "cuda:0" if ON_GPU else "cpu"
# The tests run side by side, and these libraries' idle threads spin.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
# Before anything imports numpy or Triton, or looks for a GPU.
if not ON_GPU:
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
    # The interpreter's `tl.dot` is numpy's product, whose newer kernels round equal rows differently by their place.
    os.environ["OPENBLAS_CORETYPE"] = "Nehalem"
