"""Benchmarks that time formulareg and the fastest peer library in the same run.

`python -m benchmarks --help` lists the groups. Each is a module with a `run` function.
"""
