"""Identification of the coefficients of GAM terms that share an unpenalized linear component.

In `s(x) + te(x, z)` or `s(x) + s(x, by=g)`, a linear function of x can move between the terms
without changing the fitted values. It is assigned to the term of lowest order, and the terms of
higher order become orthogonal to it over the training rows. The result does not depend on the
order of the terms or on the names of the levels.
"""

from functools import partial

import numpy as np

from formulareg.design.spec.smooth_terms import get_smooth_order
from formulareg.model.fit import Fit
from formulareg.type_aliases import FloatArray


def assign_shared_linear_components(fit: Fit) -> tuple[FloatArray, FloatArray]:
    """Return the slopes with each shared linear component assigned to its lowest-order term.

    Returns
    -------
    slopes : ndarray of shape (n_columns,)
        The reassigned slopes, without NaN for aliased columns.
    loadings : ndarray of shape (n_columns, rank)
        Their loadings on the whitened coefficients: `loadings @ loadings.T` is their covariance
        at unit dispersion.
    """
    solution, terms = fit.linearized_solution, fit.model_spec.terms
    slopes_and_loadings = np.c_[np.nan_to_num(solution.slopes), solution.inverse_cholesky]
    if solution.dependencies is not None:
        null_space = solution.dependencies.vectors * solution.dependency_mask
        gram = solution.total_moments.cross[:-1, :-1]
        for term in sorted(terms, key=partial(get_smooth_order, fit.model_spec))[::-1]:
            if fit.model_spec.is_smooth(term) and null_space[term.columns].any():
                null_space = _minimize_term_variance(
                    slopes_and_loadings, null_space, gram, term.columns
                )
    return slopes_and_loadings[:, 0], slopes_and_loadings[:, 1:]


def _minimize_term_variance(
    slopes_and_loadings: FloatArray, null_space: FloatArray, gram: FloatArray, columns: slice
) -> FloatArray:
    """Minimize the variance of the term in `columns` by a shift along `null_space`.

    Modifies `slopes_and_loadings` in place. Returns a basis of the subspace of `null_space` that
    leaves the term unchanged, which remains available to the other terms.
    """
    products = null_space[columns].T @ gram[columns, columns]
    norms = np.sqrt(np.abs(gram.diagonal()) @ null_space**2)
    scaled_gram = products @ null_space[columns] / np.outer(norms, norms).clip(1e-300)
    eigenvalues, eigenvectors = np.linalg.eigh(scaled_gram)
    affects_term = eigenvalues > 1e-10
    eigenvectors = eigenvectors / norms.clip(1e-150)[:, None]
    basis = eigenvectors[:, affects_term] / np.sqrt(eigenvalues[affects_term])
    slopes_and_loadings -= null_space @ basis @ (basis.T @ products @ slopes_and_loadings[columns])
    return np.asarray(null_space @ eigenvectors[:, ~affects_term])
