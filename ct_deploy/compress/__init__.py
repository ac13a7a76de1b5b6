"""Making a trained network faster: prune its channels, refit, and distil from the original."""
