"""Reads and writes studies in the warehouse.

`studies` opens and closes a study, `facts` reads its results, and `judging` stores its judgement
and reads how results have changed over time.
"""
