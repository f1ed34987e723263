"""Internal. Results laid out for people."""
