"""Numerical optimization: unconstrained iteration and dense constrained problems.

`newton` drives the iterations of a `NewtonModel`. `interior_point`, `quadratic_program` and
`polyhedral_projection` solve linear programs, quadratic programs and projections.
"""
