"""Encoding of data as blocks of the design matrix, according to a fitted `ModelSpec`.

`encoder` encodes complete rows, and `apply_spec` validates and prepares new data for it.
"""
