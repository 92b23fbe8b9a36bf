"""Streams under random faults, with every byte compared. `python -m bench.chaos --help`."""
