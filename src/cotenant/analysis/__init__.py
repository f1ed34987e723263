"""Internal. Pure functions from records and observations to figures and verdicts."""
