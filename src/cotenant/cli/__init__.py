"""Internal. The commands, kept thin. Heavy imports wait until a command needs them."""
