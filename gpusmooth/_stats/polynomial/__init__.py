"""Global weighted polynomial regression."""
