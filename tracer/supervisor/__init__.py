"""Stops threads with ptrace, in a process of its own, so that no target can tell or must wait."""
