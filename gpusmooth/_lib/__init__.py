"""Utilities that do not depend on any other part of the package."""
