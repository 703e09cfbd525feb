"""Runs the benchmarks named on the command line, or all of them."""

import importlib
import platform
import sys

BENCHMARKS = (
    "heap",
    "startup",
    "scale",
    "allocators",
    "scan",
    "fast",
    "calls",
    "forks",
    "rss",
    "go",
    "reports",
)

chosen = sys.argv[1:] or BENCHMARKS
if unknown := set(chosen) - set(BENCHMARKS):
    sys.exit(f"No benchmark is named {', '.join(unknown)}. Choose from: {', '.join(BENCHMARKS)}.")
print(f"Linux {platform.release()}, Python {platform.python_version()}")
for name in chosen:
    module = importlib.import_module(f"benchmarks.{name}")
    print(f"\n## {name}: {module.__doc__}\n", flush=True)
    module.run()
