"""Utilities for threads, progress bars, JIT compilation, result merging and atomic writes."""
