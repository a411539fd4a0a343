"""Weighted least squares from cross-products, including rank-deficient designs.

`solve` is the entry point and `solution` holds its result. `aliasing` selects the columns to drop,
`refinement` improves ill-conditioned fits, and `vif` measures multicollinearity.
"""
