"""The result of a generalized linear model."""

from __future__ import annotations

import math

import pandas as pd

from formulareg.estimation.glm.solution import GLMSolution
from formulareg.inference.hypothesis.likelihood_ratio import build_deviance_table
from formulareg.model.information_criteria import compute_information_criterion
from formulareg.reporting.glm_summaries import build_glm_summary
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import Cell
from formulareg.reporting.table_options import TableOptions
from formulareg.results.display_frames import as_report_table
from formulareg.results.generalized import GeneralizedResult
from formulareg.results.inferential import InferentialResult
lazy from formulareg.inference.hypothesis.penalized_ratio import build_penalized_deviance_table


class GLMResult(InferentialResult, GeneralizedResult, solution=GLMSolution):
    """A fitted generalized linear model.

    The coefficients are on the scale of the linear predictor. `resid` is on the response scale.
    """

    @property
    def llf(self) -> float:
        """The log-likelihood, with the same conventions as R. NaN for a quasi or Tweedie family."""
        return self._fit.statistics.likelihoods.llf

    @property
    def aic(self) -> float:
        """The Akaike information criterion.

        The parameter count includes `theta` but, as in statsmodels, not the dispersion.
        """
        return compute_information_criterion(self._fit, 2)

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, computed from the log-likelihood."""
        return compute_information_criterion(self._fit, math.log(self.solution.observation_count))

    def anova(self, type: int = 1) -> pd.DataFrame:
        """Compute an analysis of deviance table, with a likelihood ratio test of each term.

        A fit with robust standard errors uses Wald tests instead. With `firth=True` the tests use
        the penalized likelihood.

        Parameters
        ----------
        $anova_type

        Returns
        -------
        DataFrame
            The columns are df, the deviance that the term explains, chi2 and pvalue. If the
            dispersion is estimated, there is a column F, and pvalue is that of the F test.
        """
        if self.solution.is_firth and not self.solution.is_robust:
            return as_report_table(build_penalized_deviance_table(self._fit, type))
        return as_report_table(build_deviance_table(self._fit, type))

    def _build_summary(self, options: TableOptions) -> Report:
        return build_glm_summary(self._statistics, options)

    def _get_comparison_statistics(self) -> dict[str, Cell]:
        if not self._fit.family.has_likelihood:
            return super()._get_comparison_statistics()
        return super()._get_comparison_statistics() | {
            "Log-Likelihood": self.llf,
            "AIC": self.aic,
            "BIC": self.bic,
        }
