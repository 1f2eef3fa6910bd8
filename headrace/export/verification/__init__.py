"""Whether a candidate reproduces the original model."""
