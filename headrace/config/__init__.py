"""Settings: their types, their recipes and their flags. Nothing here imports torch."""
