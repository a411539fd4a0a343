"""The pairwise update of means and centered cross-products (Chan, Golub and LeVeque, 1983)."""

import numpy as np

from formulareg.runtime.arrays import Array


def merge_means(
    first_weights: Array | float, second_weights: Array | float, mean_difference: Array | float
) -> tuple[Array, Array]:
    """Return the terms that merge the moments of two sets of rows, separately in each group.

    Parameters
    ----------
    first_weights, second_weights : float or ndarray of shape (n_groups,)
        The total weights w1 and w2 of the two sets. Either or both may be zero.
    mean_difference : float or ndarray of shape (n_variables, n_groups)
        The means of the second set minus those of the first, d.

    Returns
    -------
    mean_update : ndarray shaped like `mean_difference`
        d w2 / (w1 + w2). The merged means are those of the first set plus this.
    between_deviations : ndarray shaped like `mean_difference`
        b = d sqrt(w1 w2 / (w1 + w2)). A group's merged centered cross-products are C1 + C2 + bb'.
    """
    total_weights = first_weights + second_weights
    fraction = second_weights / np.where(total_weights > 0, total_weights, 1.0)
    return mean_difference * fraction, mean_difference * np.sqrt(first_weights * fraction)
