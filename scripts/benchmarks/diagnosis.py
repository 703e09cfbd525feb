"""whether the first finding names a known cause"""

import itertools
import shutil
from collections import Counter

from diagnoses import BUSY_FAULTS, FAULTS, HEALTHY, MORE_FAULTS, trace_together

from benchmarks.measure import heading, row

AT_ONCE = 6


def run():
    more = [each for each in MORE_FAULTS if shutil.which(each.command()[0])]
    batches = itertools.batched([*FAULTS, *more, *HEALTHY], AT_ONCE, strict=False)
    grades = Counter()
    heading("program", "after", "cause", "first finding", "grade")
    for batch in (*batches, *([each] for each in BUSY_FAULTS)):
        for case, document in zip(batch, trace_together(batch), strict=True):
            found = [f"{e['cause']} {e['function'] or ''}".strip() for e in document["findings"]]
            grades[grade := case.grade(document)] += 1
            row(case, case.report, case.cause or "none", (*found, "none")[0], grade)
    print("\n" + ", ".join(f"{count} {grade}" for grade, count in grades.most_common()))
