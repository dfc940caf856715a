"""Vector-Jacobian products of the statistics, in O(N) time and memory."""
