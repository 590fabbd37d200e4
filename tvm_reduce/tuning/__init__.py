"""Tuning: MetaSchedule proposes decisions, a worker measures them, and winners go to the log."""
