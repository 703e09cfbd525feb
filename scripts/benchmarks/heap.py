"""what exact tracing costs the target"""

import os
import subprocess

from harness import Running, Target, Tracer, build

from benchmarks.measure import (
    heading,
    heaptrack_environment,
    memleak,
    row,
    self_timed,
    timed,
    untraced,
)

SQL = """
create table t(id integer primary key, name text, score real);
with recursive n(i) as (select 1 union all select i + 1 from n where i < 60000)
insert into t select i, hex(randomblob(12)), i % 997 from n;
create index by_name on t(name);
select count(*) from (select upper(name) || score from t order by 1);
select 'done';
"""
PYTHON = (
    "import json; _ = [json.loads(json.dumps({'n': [i] * 5})) for i in range(10000)]; print('done')"
)


def memtrace(pid, *options):
    return Tracer("leaks", "--max-overhead", "off", "-p", pid, *options)


def pair_time(command, attach=untraced, **options):
    with Target(*command, **options) as target, attach(target.pid):
        return self_timed(target)


def run():
    heading(
        "ns a pair",
        "untraced",
        "memtrace",
        "memleak",
        "heaptrack",
        "valgrind",
        "memleak / memtrace, added",
    )
    for depth, threads in ((16, 1), (64, 1), (16, 2)):
        command = (build("pairs.c"), depth, threads, 100_003)
        base, ours, theirs = (
            pair_time(command, attach) for attach in (untraced, memtrace, memleak)
        )
        with heaptrack_environment() as environment:
            heaptrack = pair_time(command, env=environment)
        valgrind = pair_time(("valgrind", "-q", f"--num-callers={depth}", *command))
        label = f"{depth} frames, {threads} thread{'s' * (threads > 1)}"
        row(label, base, ours, theirs, heaptrack, valgrind, (theirs - base) / (ours - base))

    print()
    heading(
        "seconds",
        "untraced",
        "memtrace",
        "memleak",
        "heaptrack",
        "valgrind",
        "memleak / memtrace, added",
    )
    python = ["/usr/bin/python3", "-u", "-c", "while True: exec(input())"]
    programs = {
        "sqlite3": (["sqlite3"], "select 'done';", SQL),
        "C++ word index": ([build("word_index.cpp")], "0", "50000"),
        "Python, PYTHONMALLOC=malloc": (python, "print('done')", PYTHON),
    }
    for label, (command, *work) in programs.items():
        base, ours, theirs = (
            job_time(command, *work, attach) for attach in (untraced, memtrace, memleak)
        )
        with heaptrack_environment() as environment:
            heaptrack = job_time(command, *work, environment=environment)
        valgrind = job_time(["valgrind", "-q", *command], *work)
        row(label, base, ours, theirs, heaptrack, valgrind, (theirs - base) / (ours - base))


def job_time(command, greeting, job, attach=untraced, environment=os.environ):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with Running(command, env={**environment, "PYTHONMALLOC": "malloc"}, **pipes) as program:

        def ask(text):
            print(text, file=program.process.stdin, flush=True)
            while (line := program.process.stdout.readline()) != "done\n":
                assert line

        ask(greeting)
        with attach(program.pid):
            return timed(lambda: ask(job))
