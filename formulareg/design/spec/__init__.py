"""The model spec: the fitted state that maps the columns of the data to a design matrix.

`fit_spec` estimates it from the training rows and `model_spec` holds it. `layout` derives the
coding and labels of the columns. The other modules handle imputed, marginal and smooth terms.
"""
