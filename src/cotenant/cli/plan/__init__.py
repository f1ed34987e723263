"""The `plan` commands, a module each, with their common options and steps in `shared`."""
