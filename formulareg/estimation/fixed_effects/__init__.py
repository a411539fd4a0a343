"""Absorption of fixed effects, without building their dummy variables.

`projection` demeans the columns, `normal_equations` solves for the effects from cross-tabulations,
and `rank` counts their degrees of freedom.
"""
