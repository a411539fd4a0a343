"""Selection and grouping of the rows that a fit uses.

`row_filter` drops incomplete and zero-weight rows and runs passes over the rest. `group_codes`
assigns rows to clusters, folds and fixed-effect levels.
"""
