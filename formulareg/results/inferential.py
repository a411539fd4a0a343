"""Inference and diagnostics that OLS and GLM results share, with the names of statsmodels."""

from __future__ import annotations

from typing import Any

import pandas as pd

from formulareg.inference.diagnostics.influence import (
    build_dfbetas_table,
    build_influence_table,
    build_outlier_table,
)
from formulareg.results.display_frames import as_report_table
from formulareg.results.linearized import LinearizedResult
from formulareg.type_aliases import FloatArray
lazy from formulareg.compat.statsmodels_export import to_statsmodels
lazy from formulareg.inference.diagnostics.boxcox import estimate_boxcox
lazy from formulareg.inference.hypothesis.glm_profile import (
    check_profile_covariance,
    compute_profile_limits,
)


class InferentialResult(LinearizedResult):
    """A fitted model whose linearization gives its leverages and diagnostics."""

    def _compute_profile_limits(self, alpha: float) -> FloatArray:
        if self._fit.model_spec.has_instruments or self.solution.is_penalized:
            return super()._compute_profile_limits(alpha)
        if not self._fit.family.is_gaussian_identity:
            return compute_profile_limits(self._fit, alpha)
        # The profile is exactly quadratic, and its signed root has a t distribution.
        check_profile_covariance(self._fit)
        return self._compute_wald_limits(alpha)

    def influence(self) -> pd.DataFrame:
        """Compute influence diagnostics for each observation.

        Returns
        -------
        DataFrame
            The columns are leverage, the standardized and studentized residuals, cooks_d (Cook's
            distance) and dffits.
        """
        return build_influence_table(self._fit, "influence()")

    def test_outliers(self) -> pd.DataFrame:
        """Test each observation as an outlier, as `outlierTest` of R's car package does.

        Returns
        -------
        DataFrame
            The `studentized` residual, its `pvalue`, and `pvalue_bonferroni`, which is adjusted for
            the number of observations. The most extreme observation is first. The test is a t test,
            or a z test if the family has no dispersion parameter.
        """
        return as_report_table(build_outlier_table(self._fit))

    @property
    def dfbetas(self) -> pd.DataFrame:
        """DFBETAS: each coefficient minus its value without an observation, in standard errors."""
        return as_report_table(build_dfbetas_table(self._fit))

    def estimate_boxcox(self, *, alpha: float = 0.05) -> pd.Series[float]:
        """Estimate the Box-Cox power transformation of a positive response.

        Parameters
        ----------
        $confidence_alpha

        Returns
        -------
        Series
            The maximum likelihood estimate `lambda`, and its likelihood-ratio confidence interval
            from `lower` to `upper`. A power of 1 is no transformation, and 0 is the logarithm.
        """
        return as_report_table(estimate_boxcox(self._fit, alpha))

    def to_statsmodels(self) -> Any:
        """Convert the fit to a statsmodels results object, without the aliased columns.

        Returns
        -------
        statsmodels RegressionResults or GLMResults
            It has the covariance matrix and likelihood of this fit, predicts from a DataFrame,
            and can be pickled. It has a formulaic model spec, so `anova_lm` and `t_test_pairwise`
            accept it. For least squares, any offset is subtracted from the response and added to
            predictions from a DataFrame.
        """
        criteria = {name: getattr(self, name) for name in ("llf", "aic", "bic")}
        return to_statsmodels(self._fit, self.cov_params(), criteria)
