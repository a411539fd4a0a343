"""The result of a generalized additive model."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import pandas as pd

from formulareg.advice import format_call_advice
from formulareg.errors import NotAvailableError
from formulareg.inference.hypothesis.wald import (
    join_hypotheses,
    parse_term_list,
    run_hypothesis_test,
)
from formulareg.inference.random_terms import build_mixed_fit, find_random_effects
from formulareg.model.residual_sums import divide_or_nan
from formulareg.reporting.glm_summaries import build_gam_summary
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import Cell
from formulareg.reporting.summaries import find_parametric_coefficients
from formulareg.reporting.table_options import TableOptions
from formulareg.results.display_frames import as_report_table
from formulareg.results.glm import GLMResult
from formulareg.results.mixed import MixedResult
lazy from formulareg.inference.hypothesis.smooth_tests import (
    build_gam_anova_table,
    build_smooth_table,
    run_random_effects_test,
    run_smooth_test,
)
lazy from formulareg.reporting.plots.smooths import build_smooth_charts

if TYPE_CHECKING:
    from formulareg.reporting.plots.dispatch import ChartBuilder
    from formulareg.reporting.render.charts import Chart


class GAMResult(GLMResult, solution="formulareg.solvers.additive.solution.GAMSolution"):
    """A fitted generalized additive model, with Bayesian standard errors as in R's mgcv."""

    @property
    def smooths(self) -> pd.DataFrame:
        """The effective degrees of freedom and an approximate test of each smooth or random term.

        The columns are `edf`, the reference degrees of freedom `ref_df`, the test statistic and
        `pvalue`.
        """
        return as_report_table(build_smooth_table(self._fit))

    @property
    def _has_penalized_terms(self) -> bool:
        return bool(self._fit.model_spec.smooths or self._fit.model_spec.random_groups)

    def _build_mixed_result(self, member_name: str) -> MixedResult:
        if self.solution.mixed_fit is None:
            raise NotAvailableError(
                f"{member_name} requires a fit with a random-effects term, such as (1 | g)."
            )
        return MixedResult(build_mixed_fit(self._fit))

    @property
    def cov_re(self) -> dict[str, pd.DataFrame]:
        """The diagonal covariance matrix of the random effects, by grouping factor."""
        return self._build_mixed_result("cov_re").cov_re

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """The conditional modes (BLUPs) by grouping factor, with a row for each level."""
        return self._build_mixed_result("random_effects").random_effects

    @property
    def dfbetas(self) -> pd.DataFrame:
        """DFBETAS: each coefficient minus its value without an observation, in standard errors."""
        if self.solution.mixed_fit is not None:
            raise NotAvailableError(
                "dfbetas is not available for a model with random effects. Use "
                f"{format_call_advice('influence')} for Cook's distances."
            )
        return super().dfbetas

    @property
    def effective_df(self) -> float:
        """The effective degrees of freedom of the whole model, including the intercept."""
        return self.solution.rank

    @property
    def rsquared_adj(self) -> float:
        """R² on the response scale, adjusted for the effective degrees of freedom."""
        fit = self._fit
        unexplained_fraction = 1 - fit.statistics.residual_sums.compute_rsquared(
            fit.statistics.spans_constant
        )
        return 1 - unexplained_fraction * divide_or_nan(
            fit.nobs - fit.statistics.spans_constant, self.df_resid
        )

    def coef_table(self, alpha: float = 0.05, *, exponentiate: bool = False) -> pd.DataFrame:
        """Tabulate the parametric coefficients with their Wald tests and confidence intervals.

        The basis coefficients of smooth terms are omitted, because they are not interpretable
        individually. They are in `params`.

        Parameters
        ----------
        $confidence_alpha
        $exponentiate

        Returns
        -------
        DataFrame
            The columns are coef, se, t (z if the dispersion is known), pvalue, lower and upper.
        """
        table = super().coef_table(alpha, exponentiate=exponentiate)[
            find_parametric_coefficients(self._fit)
        ]
        if self._fit.model_spec.smooths:
            table.attrs["notes"] = [
                *table.attrs.get("notes", []),
                "The smooth terms are tested in smooths.",
            ]
        return as_report_table(table)

    def anova(self, type: int = 2) -> pd.DataFrame:
        """Test each parametric term with a Wald test, and each smooth with an approximate test.

        A model without smooth or random terms gets the analysis of deviance of `GLMResult.anova`.

        Parameters
        ----------
        type : {2, 3}
            Test each term after all terms that do not contain it (type II), or after all other
            terms (type III).

        Returns
        -------
        DataFrame
            The columns are df, F (chi2 if the dispersion is known) and pvalue. A Gaussian model with
            random effects also has df_resid, which is Satterthwaite's for a parametric term.
        """
        if not self._has_penalized_terms:
            return super().anova(type)
        return as_report_table(build_gam_anova_table(self._fit, type))

    def test(
        self, hypothesis: str | list[str], *, method: str = "wald", draws: int = 9999, seed: int = 0
    ) -> pd.Series[float]:
        """Test hypotheses or whole terms, with an approximate test for a smooth term.

        Parameters
        ----------
        $hypothesis
        method : {"wald"}
            The wild cluster bootstrap is not available for a GAM.
        draws, seed : int
            Unused.

        Returns
        -------
        Series
            The test statistic, its degrees of freedom and pvalue.
        """
        text = join_hypotheses(hypothesis)
        if method != "wald":
            return super().test(text, method=method, draws=draws, seed=seed)
        if effects := find_random_effects(self._fit.model_spec, text):
            return as_report_table(run_random_effects_test(self._fit, effects, text))
        terms = parse_term_list(self._fit, text)
        if any(map(self._fit.model_spec.is_smooth, terms)):
            return as_report_table(run_smooth_test(self._fit, terms, text))
        if self.solution.mixed_fit is not None and self.solution.mixed_fit.has_satterthwaite_df:
            return as_report_table(run_hypothesis_test(build_mixed_fit(self._fit), text))
        return super().test(text)

    def _build_summary(self, options: TableOptions) -> Report:
        return build_gam_summary(self._statistics, self.smooths, options)

    def to_statsmodels(self) -> NoReturn:
        """Raise `NotAvailableError`, because statsmodels does not fit smooth terms by REML."""
        raise NotAvailableError(
            "to_statsmodels() is not available for an additive model, because statsmodels does not "
            "estimate smoothing parameters by REML. Use design_matrices to export the design matrix."
        )

    def charts(self) -> Mapping[str, ChartBuilder]:
        """Return the kinds of plot, which include "smooths" if the model has smooth terms.

        Returns
        -------
        dict
            For each kind, the function that builds its charts.
        """
        smooth_charts = (
            {"smooths": partial(build_smooth_charts, self._fit)}
            if self._has_penalized_terms
            else {}
        )
        return {**smooth_charts, **super().charts()}

    def _build_overview_charts(self) -> list[Chart]:
        return (
            build_smooth_charts(self._fit, None)
            if self._has_penalized_terms
            else super()._build_overview_charts()
        )

    def _get_comparison_statistics(self) -> dict[str, Cell]:
        edfs = {f"edf of {label}": edf for label, edf in self.smooths["edf"].items()}
        return edfs | super()._get_comparison_statistics() | {"Effective df": self.effective_df}
