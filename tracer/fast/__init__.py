"""`leaks --fast`: a gate in the target that lets only sampled calls reach the probes."""
