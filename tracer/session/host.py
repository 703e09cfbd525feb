"""The machine that memtrace runs on."""

import platform

import tracer
from tracer.capture.model.run import Host


def this_host() -> Host:
    return Host(platform.node(), platform.release(), tracer.__version__)
