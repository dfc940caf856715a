"""The compiled engine for CUDA GPUs, built on CuPy. All code outside `kernels` runs on the host."""
