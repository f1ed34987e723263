"""Internal. What to run: validated models and the catalogue of templates."""
