"""Adapters for xarray objects, and the CF conventions."""
