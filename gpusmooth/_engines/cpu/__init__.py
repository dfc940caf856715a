"""The compiled engine on the CPU, through Numba."""
