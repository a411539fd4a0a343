"""Generalized linear mixed models, by Laplace's approximation or adaptive quadrature.

The model is link(mu) = X beta + Z b, with b ~ N(0, Psi). Each Newton step for b is a linear mixed
model of the working response, so the linear algebra is that of `estimation.mixed`.
"""
