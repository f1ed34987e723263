"""The self-check: one file that tests a GPU machine against what cotenant assumes of GPUs.

`archive` builds the file, and `recorder` is the part that runs on the machine. `result` reads what
it recorded, and `judging` judges that with the three `*_checks` modules.
"""
