"""The kinds of capture, one for each investigation."""

from tracer.capture.heap import HeapCapture

Capture = HeapCapture
