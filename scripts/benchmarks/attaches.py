"""1,000 attaches to processes that are milliseconds old, or keep calling exec"""

from stress import attach_to_young_and_execing

from benchmarks.measure import heading, row

TIMES = 1000


def run():
    errors = attach_to_young_and_execing(TIMES, seed=2)
    heading("attaches", "errors")
    row(TIMES, len(errors))
    for error in errors:
        print(error)
