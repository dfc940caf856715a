"""Event effects relative to a baseline."""
