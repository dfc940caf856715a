"""Conversion of a chunk to sorted, compacted and centered series, and back."""
