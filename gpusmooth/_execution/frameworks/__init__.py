"""PyTorch and JAX tensors on the NumPy and CuPy engines, which view them through DLPack.

Each statistic becomes one `Operation` in the framework, with custom rules for gradients and `vmap`.
The modules `torch` and `jax` register those rules, and are imported when a tensor first arrives.
"""
