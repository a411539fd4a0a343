"""Shrinkage estimators: penalized least squares, forward stagewise and regression on components.

The public solvers are in `ridge`, `lasso`, `stagewise`, `pcr` and `pls`. Each fits a coefficient
path to the samples defined in `samples`, and selects a point on that path as specified in `tuning`.
"""
