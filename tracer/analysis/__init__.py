"""Judgement: functions from recorded data to verdicts. None of them looks at a process."""
