"""Growing or steady."""

import json

import pytest
from harness import Target, Tracer, build, functions, stacks_with


def test_a_real_process():
    with (
        Target(build("trends.c")) as target,
        Tracer("leaks", "--json", "-d", 6, "-p", target.pid) as tracer,
    ):
        print(file=target.process.stdin, flush=True)
        report = json.loads(tracer.wait())
    verdicts = {functions(stack["frames"])[0]: stack["verdict"] for stack in report["stacks"]}
    assert verdicts == {
        "grows": "growing",
        "initialises": "steady",
        "caches": "steady",
        "bursts": "steady",
    }
    assert stacks_with(report, "grows")[0]["bytes_per_hour"] == pytest.approx(360e6, rel=0.1)
    # The burst lasts 10 ms, far less than the time between two samples.
    assert report["activity"][0]["peak"]["bytes"] == 10**7 + 100_000 + 500_000 + 152_000
    top = report["peak_stacks"][0]
    assert functions(top["frames"])[0] == "bursts"
    assert top["bytes"] == 10**7
