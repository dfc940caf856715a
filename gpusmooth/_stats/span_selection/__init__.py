"""Selection of a span for each series."""
