"""Running a trained model: its predictions, scores, embeddings and heat maps."""
