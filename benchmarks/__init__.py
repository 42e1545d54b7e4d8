"""ODIN beside its peers, timed in turns in one run: `python -m benchmarks`."""
