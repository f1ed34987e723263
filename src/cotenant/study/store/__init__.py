"""Reads and writes studies in the warehouse.

`studies` opens and closes a study, `facts` reads its results, `judging` stores its judgement, and
`history` reads how results have changed over time.
"""
