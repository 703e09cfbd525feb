"""Runs the command line for `python -m tracer`."""

from tracer.cli.main import main

main()
