"""Runs the benchmarks named on the command line, or all of them."""

import importlib
import platform
import sys

BENCHMARKS = (
    "diagnosis",
    "heap",
    "guard",
    "startup",
    "scale",
    "allocators",
    "scan",
    "census",
    "fast",
    "calls",
    "forks",
    "rss",
    "go",
    "reports",
)

# These take many minutes, and run only by name.
ENDURANCE = ("healthy", "soak", "kills", "attaches")

chosen = sys.argv[1:] or BENCHMARKS
if unknown := set(chosen) - {*BENCHMARKS, *ENDURANCE}:
    names = ", ".join((*BENCHMARKS, *ENDURANCE))
    sys.exit(f"No benchmark is named {', '.join(unknown)}. Choose from: {names}.")
print(f"Linux {platform.release()}, Python {platform.python_version()}")
for name in chosen:
    module = importlib.import_module(f"benchmarks.{name}")
    print(f"\n## {name}: {module.__doc__}\n", flush=True)
    module.run()
