"""Training a detector from labelled images, and making a trained one smaller."""
