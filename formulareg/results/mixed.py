"""The result of a mixed model."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

import pandas as pd

from formulareg.errors import UnknownKeyError
from formulareg.inference.hypothesis.wald_anova import (
    build_chi2_anova_table,
    build_wald_anova_table,
)
from formulareg.messages import format_suggestion
from formulareg.model.information_criteria import compute_information_criterion
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import Cell
from formulareg.reporting.table_options import TableOptions
from formulareg.results.display_frames import as_report_table
from formulareg.results.generalized import GeneralizedResult
from formulareg.results.wald import WaldResult
lazy from formulareg.inference.importance.mixed_importance import compute_mixed_importance
lazy from formulareg.inference.parametric_bootstrap import build_parametric_bootstrap_table
lazy from formulareg.inference.variance_components import VariancePartition, build_variance_table
lazy from formulareg.reporting.mixed_summary import build_mixed_summary, tabulate_random_effects

if TYPE_CHECKING:
    from formulareg.estimation.mixed.solution import MixedSolution


class FactorFrames(dict[str, pd.DataFrame]):
    """A frame for each grouping factor. The variables of a label such as "a:b" have any order."""

    def __missing__(self, label: str) -> pd.DataFrame:
        for known_label, frame in self.items():
            if sorted(known_label.split(":")) == sorted(str(label).split(":")):
                return frame
        hint = format_suggestion(str(label), self)
        raise UnknownKeyError(f"{label!r} is not a grouping factor. {hint}")


class MixedResult(WaldResult, solution="formulareg.estimation.mixed.solution.MixedSolution"):
    """A fitted mixed model. `params` and its tests are those of the fixed effects."""

    @property
    def solution(self) -> MixedSolution:
        """The solver's output, including the random effects and their covariances."""
        return cast("MixedSolution", self._fit.solution)

    def _label_factors(self, frames: Iterable[pd.DataFrame]) -> FactorFrames:
        labels = (factor.label for factor in self._fit.model_spec.random_factors)
        return FactorFrames(zip(labels, frames, strict=True))

    @property
    def cov_re(self) -> dict[str, pd.DataFrame]:
        """The covariance matrix of the random effects, by grouping factor."""
        factors = self._fit.model_spec.random_factors
        return self._label_factors(
            pd.DataFrame(covariance, [*factor.effect_labels], [*factor.effect_labels], copy=True)
            for factor, covariance in zip(factors, self.solution.random_covariances, strict=True)
        )

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """The conditional modes (BLUPs) by grouping factor, with a row for each level."""
        factors, solution = self._fit.model_spec.random_factors, self.solution
        return self._label_factors(
            factor.label_levels(modes, has_rows)
            for factor, modes, has_rows in zip(
                factors, solution.modes, solution.level_masks, strict=True
            )
        )

    @property
    def variance_components(self) -> pd.DataFrame:
        """The standard deviations and correlations of the random effects, with 95% intervals."""
        return as_report_table(build_variance_table(self._fit, 0.05))

    @property
    def is_singular(self) -> bool:
        """Whether the estimate is on the boundary: a variance of 0, or a perfect correlation."""
        return bool(self.solution.singular_factors)

    @property
    def scale(self) -> float:
        """The estimated residual variance, or the dispersion of a generalized model."""
        return self.solution.scale.variance

    @property
    def df_resid(self) -> int:
        """The number of observations minus that of fixed effects. Tests have their own df."""
        return self.solution.observation_count - self.solution.rank

    @property
    def llf(self) -> float:
        """The log-likelihood, which under REML is the restricted log-likelihood."""
        return self.solution.llf

    @property
    def aic(self) -> float:
        """The Akaike information criterion. As in lme4, it counts the variance parameters."""
        return compute_information_criterion(self._fit, 2)

    @property
    def bic(self) -> float:
        """The Bayesian information criterion. As in lme4, it counts the variance parameters."""
        return compute_information_criterion(self._fit, math.log(self.nobs))

    @property
    def icc(self) -> float:
        """The intraclass correlation: the random effects' share of the variance that is not fixed."""
        return VariancePartition.from_fit(self._fit).icc

    @property
    def rsquared_marginal(self) -> float:
        """Nakagawa's marginal R²: the proportion of variance that the fixed effects explain."""
        return VariancePartition.from_fit(self._fit).rsquared_marginal

    @property
    def rsquared_conditional(self) -> float:
        """Nakagawa's conditional R²: the proportion that the fixed and random effects explain."""
        return VariancePartition.from_fit(self._fit).rsquared_conditional

    def anova(self, type: int = 3) -> pd.DataFrame:
        """Test each fixed term with an F test that has Satterthwaite's degrees of freedom.

        Parameters
        ----------
        $anova_type

        Returns
        -------
        DataFrame
            The columns are df, F, df_resid and pvalue. As in lmerTest, the default is type 3.
        """
        least_squares = self.solution.basis.least_squares.build_estimates(self._fit.model_spec)
        table = build_wald_anova_table(self._fit, type, least_squares)
        table.attrs["notes"] = [
            f"Type {'I' * type} F tests, with Satterthwaite's degrees of freedom."
        ]
        return as_report_table(table)

    def bootstrap(self, draws: int = 1000, seed: int = 0, *, alpha: float = 0.05) -> pd.DataFrame:
        """Estimate standard errors and confidence intervals with the parametric bootstrap.

        The model is refitted to responses that are simulated from it, with new random effects.

        Parameters
        ----------
        draws : int
            The number of simulated responses.
        seed : int
            The random seed for the simulation.
        $confidence_alpha

        Returns
        -------
        DataFrame
            For each coefficient, and then each standard deviation and correlation, its `estimate`,
            its standard error `se`, the percentile interval `lower` to `upper`, and `selected`,
            the proportion of draws in which it is nonzero.
        """
        return as_report_table(build_parametric_bootstrap_table(self._fit, draws, seed, alpha))

    def importance(self) -> pd.DataFrame:
        """Measure the importance of each fixed term by the decrease in marginal R² without it.

        Returns
        -------
        DataFrame
            For each term, its `standardized` effect, the decrease `r2_lost` from refitting without
            it and all terms that contain it, and that as a proportion of the marginal R², `share`.
        """
        return as_report_table(compute_mixed_importance(self._fit))

    def _build_summary(self, options: TableOptions) -> Report:
        return build_mixed_summary(self._fit, options)

    def _get_comparison_statistics(self) -> dict[str, Cell]:
        return {
            "Method": self.solution.method_name,
            **tabulate_random_effects(self._fit),
            "Marginal R-squared": self.rsquared_marginal,
            "Conditional R-squared": self.rsquared_conditional,
            "AIC": self.aic,
            "BIC": self.bic,
        }


class GeneralizedMixedResult(
    MixedResult,
    GeneralizedResult,
    solution="formulareg.estimation.glmm.solution.GeneralizedMixedSolution",
):
    """A fitted generalized mixed model. Its coefficients are conditional on the random effects."""

    def anova(self, type: int = 3) -> pd.DataFrame:
        """Test each fixed term with a Wald chi-squared test.

        Parameters
        ----------
        $anova_type

        Returns
        -------
        DataFrame
            The columns are df, chi2 and pvalue. The default is type 3.
        """
        return as_report_table(build_chi2_anova_table(self._fit, type))
