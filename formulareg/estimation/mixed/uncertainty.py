"""The sampling variance of the estimated variances, and Satterthwaite's degrees of freedom."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, override

import numpy as np

from formulareg.estimation.estimates import DenseEstimates, WaldTest
from formulareg.estimation.mixed.chart import Chart, Loadings, is_singular_loading
from formulareg.estimation.mixed.criterion import Criterion
from formulareg.estimation.mixed.optimizer import differentiate_criterion
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.estimation.mixed.solution import MixedSolution

_FLAT_CURVATURE = 1e-6  # the deviance does not depend on a direction with less than this


@dataclass(frozen=True, eq=False)
class VarianceUncertainty:
    """The derivatives of the variance estimates along independent sources of sampling error.

    There are n_sources of them, each with unit variance: the principal directions of the covariance
    parameters, and last the error variance given those. The sampling variance of a function of the
    estimates is thus the sum of its squared derivatives. All arrays are in the internal basis.

    Attributes
    ----------
    fixed : ndarray of shape (n_sources, n_fixed, n_fixed)
        The derivatives of the covariance of the fixed effects.
    random : list of ndarray of shape (n_sources, n_effects, n_effects)
        The derivatives of the covariance of each factor's effects.
    log_error_variance : ndarray of shape (n_sources,)
        The derivatives of log(sigma^2).
    is_identified : bool
        False if the deviance is flat in some direction, which is then omitted.
    """

    fixed: FloatArray
    random: list[FloatArray]
    log_error_variance: FloatArray
    is_identified: bool

    @classmethod
    def from_optimum(
        cls,
        criterion: Criterion,
        loadings: Loadings,
        covariance: FloatArray,
        variance: float,
        df: int,
    ) -> VarianceUncertainty:
        """Use the observed information at `loadings`, as lmerTest does.

        `covariance` is that of the fixed effects there, and `variance` and `df` are the error
        variance and its divisor.
        """
        chart = Chart.from_loadings(criterion.structures, loadings)
        with criterion.system.limit_threads():
            hessian, derivatives = differentiate_criterion(criterion, chart)
        sources, is_curved = find_error_sources(hessian)
        derivatives, relative_error = np.tensordot(sources, derivatives, 1), np.sqrt(2 / df)
        log_derivatives = np.append(derivatives[:, -1, -1] / variance, relative_error)
        psi_derivatives = chart.differentiate_covariances(
            np.vstack([sources, np.zeros(len(chart))])
        )
        random = [
            variance
            * (factor_derivatives + np.multiply.outer(log_derivatives, loading @ loading.T))
            for loading, factor_derivatives in zip(loadings, psi_derivatives, strict=True)
        ]
        fixed = np.concatenate([derivatives[:, :-1, :-1], [relative_error * covariance]])
        is_singular = any(map(is_singular_loading, loadings))
        return cls(fixed, random, log_derivatives, is_curved or is_singular)


def find_error_sources(hessian: FloatArray) -> tuple[FloatArray, bool]:
    """Return S, for which S'S is twice the inverse of a deviance's `hessian`, and whether that exists.

    The directions in which the deviance is flat are omitted.
    """
    curvatures, vectors = np.linalg.eigh(hessian)
    is_curved = curvatures > _FLAT_CURVATURE
    return (vectors[:, is_curved] * np.sqrt(2 / curvatures[is_curved])).T, bool(is_curved.all())


def compute_quadratic_forms(matrices: FloatArray, vectors: FloatArray) -> FloatArray:
    """Return v'Av for `matrices` (..., k, k) and the columns v of `vectors` (k, n), as (..., n)."""
    return np.asarray(np.einsum("...kn,kn->...n", matrices @ vectors, vectors))


def compute_satterthwaite_df(variances: FloatArray, derivatives: FloatArray) -> FloatArray:
    """Return 2 v^2 / Var(v) for `variances` (n,) with `derivatives` (n_sources, n); NaN at v = 0."""
    with np.errstate(all="ignore"):
        return np.asarray(2 / np.square(derivatives / variances).sum(axis=0))


@dataclass(frozen=True, eq=False)
class SatterthwaiteEstimates(DenseEstimates):
    """The `Estimates` of a linear mixed model, in which each contrast has its degrees of freedom.

    The inherited `df` is that of a contrast with no variance.
    """

    solution: MixedSolution

    @override
    def compute_df(self, contrasts: FloatArray | None = None) -> FloatArray:  # type: ignore[override]
        vectors = self._map_to_basis(contrasts).T
        df = compute_satterthwaite_df(
            compute_quadratic_forms(np.asarray(self.covariance), vectors),
            compute_quadratic_forms(self.solution.uncertainty.fixed, vectors),
        )
        return np.where(np.isnan(df), self.df, df)

    @override
    def run_wald_test(self, contrasts: FloatArray, values: FloatArray) -> WaldTest:
        """Combine the degrees of freedom of the principal contrasts (Fai and Cornelius, 1996)."""
        test = super().run_wald_test(contrasts, values)
        if not test.df:
            return test
        _, vectors = np.linalg.eigh(self.compute_covariance(contrasts))
        df = self.compute_df(vectors.T @ contrasts)
        if len(df) == 1 or np.ptp(df) < 1e-6 * df.max():
            return test._replace(df_denominator=float(df.mean()))
        # F has the mean of its t^2 statistics, which exists only above 2 degrees of freedom.
        mean = np.mean(df / (df - 2)) if df.min() > 2 else np.inf
        return test._replace(df_denominator=float(2 / (1 - 1 / mean)))
