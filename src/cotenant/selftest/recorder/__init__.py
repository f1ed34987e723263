"""The part of the self-check that runs on the GPU machine.

`entry` checks Python's version, and `main` runs the stages of the recording. `gpu` chooses and
watches the GPU, and `sharing` puts two tenants on it and injects faults. `processes` starts and
ends the programs that normally run in pods, `launcher` adapts them to run outside one, and
`result_file` writes what was recorded.

It travels in the archive, so it imports only the standard library of Python 3.10 and itself.
"""
