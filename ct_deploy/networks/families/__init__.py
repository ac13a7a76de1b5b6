"""Each family's head and decode."""
