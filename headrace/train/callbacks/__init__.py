"""All that watches a run and is not the loop: progress, loggers, early stopping, signals."""
