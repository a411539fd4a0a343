"""Input and output of tabular data.

`loading` turns a `data` argument into one of the `sources`, which yield batches of the
library-independent columns defined in `columns`. `readers` parses file formats.
"""
