"""Training a detector from labelled images."""
