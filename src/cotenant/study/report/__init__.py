"""The report of a study or run.

`content` reads its tables, `report` makes its page and its charts, and `terminal` prints it.
`services` has the tables and charts of each service. The verdicts come from `study.verdict`.
"""
