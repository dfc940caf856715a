"""Local Poisson and binomial regression."""
