"""BPF: compiling with bcc, loading, attaching and reading maps."""
