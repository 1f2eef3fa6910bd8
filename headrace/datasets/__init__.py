"""From stored images to batches: sources, order, preprocessing and loading."""
