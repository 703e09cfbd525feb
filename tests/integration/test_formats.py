"""Each format agrees with the tool that it is made for."""

import functools
import http.server
import os
import re
import shutil
import subprocess
import threading

import pytest
from browser import run_in_page
from harness import build, functions, held_by, library, memtrace, output_of, report_of, save_capture
from witnesses import pprof_top

from tracer.units import parse_size

HOSTILE = '</script><img src=x onerror="document.title=`owned`">;\x1b[2J'


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return save_capture(
        tmp_path_factory.mktemp("formats") / "saved",
        build("stacks.cpp"),
        library("plugin.c", "libplugin.so"),
    )


def test_top_equals_pprofs(tmp_path, capture):
    memtrace("report", capture, "--format", "pprof", "-o", tmp_path / "profile")
    rows = [
        re.split(r"  +", line.strip())
        for line in memtrace("report", capture, "--format", "top", "-T", 999).stdout.splitlines()[
            2:
        ]
    ]
    theirs = pprof_top(tmp_path / "profile")
    ours = {name: (parse_size(flat), parse_size(cum)) for flat, _, _, cum, _, name in rows}
    assert ours.keys() == theirs.keys()
    assert all(ours[name] == pytest.approx(theirs[name], rel=0.05) for name in theirs)
    total = sum(flat for flat, _ in theirs.values())
    assert [row[4] for row in rows] == [f"{theirs[row[5]][1] / total:.2%}" for row in rows]

    report = report_of("report", capture)
    lost = sum(
        flat for flat, _ in pprof_top(tmp_path / "profile", "-sample_index=lost_space").values()
    )
    assert lost == sum(stack["lost_bytes"] or 0 for stack in report["stacks"]) > 0


def test_folded_stacks_run_from_the_root(capture):
    lines = memtrace("report", capture, "--format", "folded").stdout.splitlines()
    (line,) = (each for each in lines if "queue::submit" in each)
    assert line.startswith("_start;")
    assert line.endswith(";main;queue::submit();operator new(unsigned long) 70002")


def test_focus_and_ignore(capture):
    report = report_of("report", capture, "--focus", "libplugin|queue::", "--ignore", "grow")
    assert sorted(stack["bytes"] for stack in report["stacks"]) == [70002, 70010, 70011]


@pytest.fixture(scope="module")
def stripped(tmp_path_factory):
    """A capture of a stripped program that is gone, and a folder with its debug file."""
    folder, program = tmp_path_factory.mktemp("stripped"), build("family.c")
    subprocess.run(["strip", "-o", folder / "daemon", program], check=True)
    saved = save_capture(folder / "saved", folder / "daemon")
    build_id = re.search(r"Build ID: (\w+)", output_of("readelf", "-n", program).stdout)[1]
    (folder / "daemon").unlink()
    (folder / f"buildid/{build_id}").mkdir(parents=True)
    shutil.copy(program, folder / f"buildid/{build_id}/debuginfo")
    shutil.copy(build("threads.c"), folder / "another.debug")
    return saved, folder


def test_frames_are_named_later_from_a_folder(stripped):
    saved, folder = stripped
    assert held_by(report_of("report", saved), "by_malloc") == (0, 0)
    report = report_of("report", saved, "--debug-dir", folder, "--focus", "by_posix_memalign")
    assert functions(report["stacks"][0]["frames"])[:3] == ["aligned", "by_posix_memalign", "main"]


def test_debuginfod_is_asked_only_on_request(stripped):
    saved, folder = stripped
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = os.environ | {
            "DEBUGINFOD_URLS": f"http://127.0.0.1:{server.server_port}",
            "no_proxy": "*",
        }
        unasked, asked = (
            report_of("report", saved, *each, env=environment) for each in ((), ("--debuginfod",))
        )
        server.shutdown()
    assert held_by(unasked, "by_malloc") == (0, 0)
    assert held_by(asked, "by_malloc") == (1313, 101)


def test_the_page_in_a_browser_with_a_hostile_name(tmp_path):
    rename = (f"--redefine-sym=lost_plain={HOSTILE}", "--strip-debug")
    subprocess.run(["objcopy", *rename, build("lost.c"), tmp_path / "daemon"], check=True)
    saved, page = save_capture(tmp_path / "saved", tmp_path / "daemon"), tmp_path / "page.html"
    memtrace("report", saved, "--format", "html", "-o", page)
    found = run_in_page(
        page,
        """
        const frames = () => [...document.querySelectorAll("#flame g")];
        const frame = text => frames().find(g => g.__data__?.data.name.includes(text));
        const fill = text => frame(text).querySelector("rect").getAttribute("fill");
        const width = text => +frame(text).querySelector("rect").getAttribute("width");
        const result = {lost: fill("<img"), kept: fill("kept_by_global")};
        result.narrow = width("kept_by_global");
        search.value = "<IMG";
        search.dispatchEvent(new Event("input"));
        result.matches = details.textContent;
        frame("kept_by_global").dispatchEvent(new MouseEvent("click", {bubbles: true}));
        await new Promise(done => setTimeout(done, 300));
        result.wide = width("kept_by_global");
        return {...result, images: document.images.length, title: document.title};
        """,
    )
    assert found["images"] == 0
    assert found["title"].startswith("memtrace leaks")
    assert found["matches"] == "Matches: 9.9 KiB"
    assert found["lost"] != found["kept"]
    assert found["wide"] > 2 * found["narrow"]
    assert page.stat().st_size < 2**20


def test_a_filter_is_never_mistaken_for_an_all_clear(capture):
    result = memtrace("report", capture, "--focus", "no such function", "--check")
    assert result.returncode == 1
    assert result.stdout == ""
    assert "check its" in result.stderr
    assert memtrace("report", capture, "--ignore", ".").stdout.startswith("--focus and --ignore")
