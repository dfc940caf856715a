"""Noise models, standard errors and intervals."""
