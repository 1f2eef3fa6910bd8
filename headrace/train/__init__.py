"""Running a recipe: phases, schedules, checkpoints, validation and the record of it all."""
