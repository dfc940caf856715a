"""`fit`, its result `Fit`, and the lazy per-batch fit of each response type."""
