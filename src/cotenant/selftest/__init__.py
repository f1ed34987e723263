"""A single-file check of a GPU machine, and the judgement of what it records."""
