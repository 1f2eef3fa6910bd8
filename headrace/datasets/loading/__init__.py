"""From a source and a plan to batches, in an exact order."""
