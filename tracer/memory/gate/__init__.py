"""`leaks --fast`: code in the target that lets only sampled calls reach the probes."""
