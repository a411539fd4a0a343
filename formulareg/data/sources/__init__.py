"""Data frames, files, queries and Dask collections behind one interface, `base.Source`.

A source yields batches of columns, and can be read any number of times.
"""
