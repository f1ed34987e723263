"""From stored points to a decision: the audit, intervals, verdicts, standings and the history."""
