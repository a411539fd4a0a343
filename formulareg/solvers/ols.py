"""Ordinary and weighted least squares, with classical, robust or clustered standard errors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from formulareg.advice import format_option_advice
from formulareg.errors import SettingError
from formulareg.estimation.covariance.linearized_scores import apply_estimator
from formulareg.estimation.covariance.linearized_solution import (
    LinearizedSolution,
    add_classical_covariance,
)
from formulareg.estimation.covariance.sandwich import COVARIANCE_ESTIMATORS, get_estimator
from formulareg.estimation.instruments.two_stage import fit_two_stages
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.formula.terms import TermType
from formulareg.messages import validate_choice
from formulareg.solvers.settings import check_integer, setting
from formulareg.type_aliases import RowValues

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

COV_TYPE_HELP = (
    "the type of standard errors: nonrobust, HC0 to HC3 (heteroscedasticity-robust), HAC, DK "
    "(Driscoll-Kraay) or CR2 (for few clusters)"
)
MAX_LAGS = 5000
_CANONICAL_NAMES = {name.lower(): name for name in COVARIANCE_ESTIMATORS}


@dataclass(frozen=True)
class CovarianceSettings:
    """The settings that select the covariance estimator, shared by `OLS` and `GLM`."""

    cov_type: str | None = setting("nonrobust", COV_TYPE_HELP)
    maxlags: int | None = setting(
        None, "the number of lags for HAC (Newey-West) or DK standard errors"
    )
    cluster: RowValues | None = setting(
        None, "the column, or columns, to cluster standard errors by", column=True
    )

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "cov_type", _CANONICAL_NAMES.get(str(self.cov_type).lower(), self.cov_type)
        )
        validate_choice("cov_type", self.cov_type or "nonrobust", list(COVARIANCE_ESTIMATORS))
        if self.maxlags is not None:
            check_integer("maxlags", self.maxlags, 0, MAX_LAGS)
            if not get_estimator(self.cov_type or "nonrobust").is_serial:
                raise SettingError(
                    f"maxlags={self.maxlags} applies only to HAC and DK standard errors. Add "
                    f"{format_option_advice(cov_type='HAC')}."
                )
        if self.cluster is None and self.cov_type in ("cluster", "CR2"):
            raise SettingError(
                f"cov_type={self.cov_type!r} requires a column to cluster by, as in "
                f"{format_option_advice(cluster='firm')}."
            )
        if self.cluster is not None and self.resolved_cov_type not in ("cluster", "CR2"):
            raise SettingError(
                f"Clustered standard errors use the HC1 correction, not {self.cov_type}. Omit "
                f"cov_type, or use {format_option_advice(cov_type='CR2')}."
            )

    @property
    def resolved_cov_type(self) -> str:
        """The estimator to use: `cov_type`, whose default is "cluster" if `cluster` is set."""
        is_clustered = self.cluster is not None and self.cov_type in (None, "nonrobust", "HC1")
        return "cluster" if is_clustered else self.cov_type or "nonrobust"


@dataclass(frozen=True)
class OLS(CovarianceSettings):
    """Ordinary or weighted least squares.

    Minimizes the residual sum of squares, sum(w * (y - b0 - x @ b)^2). A formula with an
    instrument part is fitted by two-stage least squares.
    """

    title: ClassVar[str] = "OLS"
    accepted_terms: ClassVar[frozenset[TermType]] = frozenset(
        {TermType.FIXED_EFFECTS, TermType.INSTRUMENTS}
    )

    def solve(self, problem: Problem) -> LinearizedSolution:
        """Fit `problem` and estimate the covariance of the coefficients."""
        estimator = get_estimator(self.resolved_cov_type, self.maxlags)
        if problem.design.model_spec.has_instruments:
            return fit_two_stages(problem, estimator)
        # With lags the level means have a dense covariance, so absorbing a factor saves nothing.
        fit = solve_least_squares(
            problem if estimator.is_serial else problem.with_absorbed_factor()
        )
        return apply_estimator(estimator, problem, add_classical_covariance(fit, estimator.name))
