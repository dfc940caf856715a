"""Robustness iterations and the weights that they compute."""
