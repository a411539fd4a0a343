"""Linear mixed models, from the cross-products of their random and fixed columns.

The model is y = X beta + Z b + e, with Var(e) = sigma^2 W^-1. The effects b of each level of a
grouping factor have the covariance sigma^2 Psi = sigma^2 Lambda Lambda', so that Var(y) = sigma^2 V
for V = W^-1 + Z Psi Z'. The *dense* columns are those of [X y].
"""
