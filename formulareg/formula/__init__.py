"""Parsing and symbolic manipulation of formulas, independent of any data.

`parser` builds the expression trees of `tree`, and `expansion` applies `term_algebra` to give `terms`.
`shifts` rewrites lags, and `editing` derives modified formulas.
"""
