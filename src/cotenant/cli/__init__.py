"""The commands, which read options, call a feature and print its result.

`main` lists every command with its module.
"""
