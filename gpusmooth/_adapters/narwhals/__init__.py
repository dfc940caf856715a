"""Adapters for the table libraries that Narwhals supports, such as Polars and Arrow."""
