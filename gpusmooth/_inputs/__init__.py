"""The inputs of a call: validated options, aligned arrays, and chunks of them for an engine."""
