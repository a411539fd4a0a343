"""Build design matrices from a formula and a data source.

`bound_formula` validates a formula against a source, `spec` fits its encoding state, `encoding`
converts batches of rows to numeric `blocks`, and `design` runs passes over the training data.
"""
