"""What a run saves and resumes: its folder, its `TrainState` and its best weights."""
