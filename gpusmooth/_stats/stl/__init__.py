"""Seasonal-trend decomposition (STL and MSTL)."""
