"""The `plan` commands, a module each, with what they share in `options` and `simulations`."""
