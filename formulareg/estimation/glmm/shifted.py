"""The factorization of a working model in which Z'WZ of some level is indefinite.

The observed information of a row can be negative, as for a gamma response under the identity link,
but pseudo-rows exist only for a semidefinite Z'WZ. The Hessian is Z'WZ + Psi^-1, so moving `shift`
times the identity from the second term to the first leaves it unchanged.
"""

import math
from collections.abc import Sequence
from typing import override

import numpy as np

from formulareg.estimation.mixed.coupling import Coupling
from formulareg.estimation.mixed.cross_products import CrossProducts
from formulareg.estimation.mixed.factorization import Factorization, MixedSystem
from formulareg.linalg.batched import factorize_batch
from formulareg.type_aliases import FloatArray

_SHIFT_FACTOR = 1.001  # keeps the smallest pivot well above rounding error


def factorize_working_model(
    products: CrossProducts, loadings: Sequence[FloatArray], coupling: Coupling | None = None
) -> Factorization:
    """Return the factorization, whose `log_det` is NaN if the Hessian is not positive definite."""
    system = MixedSystem(products, coupling)
    effect_products = products.get_effect_products(0)
    diagonals = np.einsum("aam->am", effect_products)
    # A negative pivot is taken as zero, so the pseudo-rows then overstate the diagonal.
    excesses = np.square(system.effect_columns).sum(axis=1) - diagonals
    is_indefinite = (excesses > 1e-8 * np.abs(diagonals)).any(axis=0)
    if not is_indefinite.any() or not np.isfinite(effect_products).all():
        return Factorization(system, loadings)
    shift = -_SHIFT_FACTOR * np.linalg.eigvalsh(effect_products[..., is_indefinite].T).min()
    return _ShiftedFactorization(MixedSystem(products, system.coupling, shift), loadings, shift)


class _ShiftedFactorization(Factorization):
    """Factorizes with the covariance T Psi for the first factor, where T = (I - shift Psi)^-1."""

    def __init__(self, system: MixedSystem, loadings: Sequence[FloatArray], shift: float) -> None:
        loading, identity = loadings[0], np.eye(len(loadings[0]))
        root = factorize_batch((identity - shift * loading.T @ loading)[..., None])[..., 0]
        is_valid = root.diagonal().all()
        shifted_loading = np.linalg.solve(root, loading.T).T if is_valid else loading
        super().__init__(system, [shifted_loading, *loadings[1:]])
        self._transform = identity + shift * shifted_loading @ shifted_loading.T
        level_count = system.products.level_counts[0]
        self._total_shift = shift * level_count
        self.log_det += 2 * level_count * np.log(root.diagonal()).sum() if is_valid else math.nan

    @override
    def compute_scores(self, combinations: FloatArray) -> list[FloatArray]:
        first, *remaining = super().compute_scores(combinations)
        return [self._transform @ first, *remaining]

    @override
    def compute_traces(self) -> list[FloatArray]:
        first, *remaining = super().compute_traces()
        transform = self._transform
        return [transform @ first @ transform - self._total_shift * transform, *remaining]
