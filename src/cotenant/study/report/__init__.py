"""The report of a study or run.

`content` reads its tables, `report` makes its page and its charts, and `terminal`
prints it. The verdicts themselves come from `study.verdict`.
"""
