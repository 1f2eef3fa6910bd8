"""From settings, a dataset and starting weights to one `TrainingSetup`."""
