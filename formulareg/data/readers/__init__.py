"""File readers, and type inference for columns of text.

`registry` selects a `base.Reader` for a file. Formats without column types are read as strings,
which `type_inference` and `column_parser` convert to numbers, dates, booleans or factors.
"""
