"""Drives headless Chromium over its debugging pipe."""

import base64
import itertools
import json
import os
import shutil
import subprocess
import tempfile

from harness import Running

_QUIET = ("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking")
_QUIET += ("--disable-component-update", "--disable-sync")


def run_in_page(page, script, screenshot=None, scheme="light"):
    """Returns what the body of an async function returns, once the page has loaded."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        options = ["--headless", *_QUIET, "--remote-debugging-pipe", f"--user-data-dir={profile}"]
        options += ["--window-size=1280,1000", *["--no-sandbox"] * (os.geteuid() == 0)]
        # Chromium reads commands from descriptor 3, and answers on 4.
        command = [
            "sh",
            "-c",
            'exec "$@" 3<&0 4>&1 </dev/null >&2',
            "-",
            shutil.which("chromium"),
            *options,
        ]
        with Running(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as browser:
            session, characters = {}, iter(lambda: browser.process.stdout.read(1), "")

            def until(is_awaited):
                while True:
                    text = "".join(itertools.takewhile("\0".__ne__, characters))
                    if is_awaited(message := json.loads(text)):
                        return message

            def call(method, **parameters):
                browser.process.stdin.write(
                    json.dumps({"id": 1, "method": method, "params": parameters, **session}) + "\0"
                )
                browser.process.stdin.flush()
                return until(lambda message: "id" in message)["result"]

            target = call("Target.createTarget", url="about:blank")
            session = call("Target.attachToTarget", flatten=True, **target)
            call("Page.enable")
            call(
                "Emulation.setEmulatedMedia",
                features=[{"name": "prefers-color-scheme", "value": scheme}],
            )
            call("Page.navigate", url=page.as_uri())
            until(lambda message: message.get("method") == "Page.loadEventFired")
            result = call(
                "Runtime.evaluate",
                expression=f"(async () => {{{script}}})()",
                awaitPromise=True,
                returnByValue=True,
            )
            assert "exceptionDetails" not in result, result
            if screenshot:
                screenshot.write_bytes(base64.b64decode(call("Page.captureScreenshot")["data"]))
            return result["result"].get("value")
