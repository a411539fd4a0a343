"""The `Estimates` protocol, on which all Wald inference rests, and its dense implementation."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol, override

import numpy as np

from formulareg.runtime.arrays import Array, LazyArray
from formulareg.type_aliases import FloatArray, MaskArray

if TYPE_CHECKING:
    from formulareg.design.spec.model_spec import ModelSpec
    from formulareg.estimation.solution import Linear

# A covariance is singular if an eigenvalue is below this fraction of the largest.
_SINGULAR_RTOL = 1e-14
# A contrast depends on a set of directions if its cosine with their span exceeds this.
_DIRECTION_RTOL = 3e-5


class WaldTest(NamedTuple):
    """An F statistic with its numerator and denominator degrees of freedom."""

    statistic: float
    df: int
    df_denominator: float


class Estimates(Protocol):
    """Estimated parameters b with their covariance V, from `Solution.build_estimates`.

    The methods take *contrasts* L, a dense or sparse array of shape (k, n_parameters) that has one
    linear combination of the parameters in each row. None is the identity matrix. Only
    `compute_covariance` may form a matrix with a row and a column for each parameter.
    """

    @property
    def labels(self) -> list[str | None]:
        """The label of each parameter; None for the placeholder of an absent intercept."""

    @property
    def params(self) -> FloatArray:
        """The estimates b, of shape (n_parameters,), with NaN where aliased."""

    @property
    def is_exact(self) -> bool:
        """Whether V is rounding error, so that test statistics are undefined."""

    def compute_covariance(self, contrasts: FloatArray | None = None) -> FloatArray:
        """Return L V L', of shape (k, k)."""

    def compute_standard_errors(self, contrasts: FloatArray | None = None) -> FloatArray:
        """Return sqrt(diag(L V L')), of shape (k,), with NaN where V cannot be estimated."""

    def compute_df(self, contrasts: FloatArray | None = None) -> FloatArray | float:
        """Return the degrees of freedom of each contrast's t statistic: shape (k,), or a scalar."""

    def run_wald_test(self, contrasts: FloatArray, values: FloatArray) -> WaldTest:
        """Return the test with F = `values`' (L V L')^-1 `values` / k; NaN if that is undefined.

        The contrasts must be estimable and linearly independent. `values`, of shape (k,), has the
        differences between their estimated and hypothesized values.
        """

    def find_violations(self, contrasts: FloatArray, rtol: float) -> Array:
        """Return a mask, of shape (k, n_dependencies), of the dependencies that L violates.

        A contrast with any violation is not estimable. `rtol` is the relative accuracy of L.
        """


@dataclass(frozen=True, eq=False)
class LinearEstimates[SolutionT: Linear]:
    """The labels and parameters of a `Linear` solution: the intercept, and then the slopes."""

    solution: SolutionT
    model_spec: ModelSpec

    @property
    def labels(self) -> list[str | None]:
        """See `Estimates.labels`."""
        return ["Intercept" if self.model_spec.intercept else None, *self.model_spec.labels]

    @property
    def params(self) -> FloatArray:
        """See `Estimates.params`."""
        return self.solution.parameters


@dataclass(frozen=True, eq=False)
class DenseEstimates(LinearEstimates["Linear"], Estimates):
    """`Estimates` with the dense covariance V = `loadings` @ `covariance` @ `loadings`.T.

    The factors are kept apart because V itself is ill-conditioned if the columns are.

    Attributes
    ----------
    loadings : ndarray of shape (n_parameters, rank)
        The linear map from the coefficients of an orthonormal basis of the design, whose columns
        have a mean square of 1, to the parameters.
    covariance : ndarray or LazyArray of shape (rank, rank)
        The covariance of the coefficients of that basis; NaN if it cannot be estimated.
    df : float
        The degrees of freedom of every contrast.
    """

    loadings: FloatArray
    covariance: Array | LazyArray
    df: float
    is_exact: bool = False

    def _map_to_basis(self, contrasts: FloatArray | None) -> FloatArray:
        return self.loadings if contrasts is None else np.asarray(contrasts @ self.loadings)

    @override
    def compute_covariance(self, contrasts: FloatArray | None = None) -> FloatArray:
        loadings = self._map_to_basis(contrasts)
        return np.asarray(loadings @ np.asarray(self.covariance) @ loadings.T)

    @override
    def compute_standard_errors(self, contrasts: FloatArray | None = None) -> FloatArray:
        loadings = self._map_to_basis(contrasts)
        variances = np.vecdot(loadings @ np.asarray(self.covariance), loadings)
        return np.asarray(np.sqrt(variances.clip(0)))

    @override
    def compute_df(self, contrasts: FloatArray | None = None) -> float:
        return self.df

    @override
    def run_wald_test(self, contrasts: FloatArray, values: FloatArray) -> WaldTest:
        loadings, covariance = self._map_to_basis(contrasts), np.asarray(self.covariance)
        statistic = compute_wald_statistic(loadings, covariance, values)
        return WaldTest(statistic, len(values), self.df)

    @override
    def find_violations(self, contrasts: FloatArray, rtol: float) -> Array:
        if (dependencies := self.solution.dependencies) is None:
            return np.zeros((contrasts.shape[0], 0), bool)
        vectors = dependencies.parameter_vectors
        return dependencies.find_violations(
            contrasts @ vectors,
            np.linalg.norm(self._map_to_basis(contrasts), axis=1, keepdims=True),
            rtol * np.abs(contrasts) @ np.abs(vectors),
        )


class RobustEstimates(DenseEstimates):
    """`DenseEstimates` whose `covariance` is zero in the directions where it cannot be estimated.

    Every result for a contrast that depends on such a direction is NaN.
    """

    @cached_property
    def _degenerate_directions(self) -> FloatArray:
        eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(np.asarray(self.covariance)))
        return eigenvectors[:, eigenvalues < _SINGULAR_RTOL * eigenvalues.max(initial=0)]

    def _is_degenerate(self, contrasts: FloatArray | None) -> MaskArray:
        return depends_on_directions(self._map_to_basis(contrasts), self._degenerate_directions)

    @override
    def compute_covariance(self, contrasts: FloatArray | None = None) -> FloatArray:
        mask = self._is_degenerate(contrasts)
        return np.where(mask | mask[:, None], np.nan, super().compute_covariance(contrasts))

    @override
    def compute_standard_errors(self, contrasts: FloatArray | None = None) -> FloatArray:
        standard_errors = super().compute_standard_errors(contrasts)
        return np.where(self._is_degenerate(contrasts), np.nan, standard_errors)

    @override
    def run_wald_test(self, contrasts: FloatArray, values: FloatArray) -> WaldTest:
        test = super().run_wald_test(contrasts, values)
        return test._replace(statistic=np.nan) if self._is_degenerate(contrasts).any() else test


def depends_on_directions(loadings: FloatArray, directions: FloatArray) -> MaskArray:
    """Return a mask of the rows of `loadings` that are not orthogonal to orthonormal `directions`."""
    norms = np.linalg.norm(loadings @ directions, axis=1)
    return np.asarray(norms > _DIRECTION_RTOL * np.linalg.norm(loadings, axis=1))


def compute_wald_statistic(loadings: FloatArray, covariance: Array, values: FloatArray) -> float:
    """Return `values`' (L V L')^-1 `values` / k for `loadings` L and `covariance` V; NaN if singular."""
    # Orthonormalize, so that the singularity test does not depend on the columns' units.
    basis, triangle = np.linalg.qr(loadings.T)
    covariance = basis.T @ covariance @ basis
    if not (len(values) and np.isfinite(covariance).all()):
        return np.nan
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    if not eigenvalues[0] > _SINGULAR_RTOL * eigenvalues[-1]:
        return np.nan
    return float(np.mean((np.linalg.solve(triangle.T, values) @ eigenvectors) ** 2 / eigenvalues))
