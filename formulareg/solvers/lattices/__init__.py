"""Calibrated lattice regression, with optional monotonicity constraints.

Each term passes through a piecewise-linear calibrator onto one axis of a multilinearly interpolated
lookup table; see Gupta et al. (2016), "Monotonic calibrated interpolated look-up tables". `lattice`
holds the solver, `calibration` the optimizer, and `tuning` the cross-validation.
"""
