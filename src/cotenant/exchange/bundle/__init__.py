"""A study or a run as a folder that someone else can check, import and run again."""
