"""Wald tests and confidence intervals for any model whose solution has `Estimates`."""

from __future__ import annotations

import numpy as np
import pandas as pd

from formulareg.advice import format_call_advice
from formulareg.errors import NotAvailableError
from formulareg.estimation.limits import MAX_MOMENT_COLUMNS
from formulareg.inference.hypothesis.wald import (
    build_coefficient_columns,
    get_statistic_name,
    join_hypotheses,
    run_hypothesis_test,
)
from formulareg.inference.hypothesis.wald_anova import build_wald_anova_table
from formulareg.messages import validate_choice
from formulareg.model.estimability import require_estimates
from formulareg.model.fit import Fit
from formulareg.reporting.glm_summaries import build_table_summary
from formulareg.reporting.render.report import Report
from formulareg.reporting.summaries import build_coefficient_test_tables
from formulareg.reporting.table_options import TableOptions
from formulareg.results.base import Result
from formulareg.results.display_frames import as_report_table
from formulareg.results.linear import LinearResult
from formulareg.type_aliases import FloatArray
lazy from formulareg.inference.event_studies import EventStudy, run_pretrend_test
lazy from formulareg.inference.hypothesis.instruments import build_anderson_rubin_table
lazy from formulareg.inference.hypothesis.wild_test import run_wild_test


class WaldResult(LinearResult):
    """A fitted model whose coefficients have standard errors."""

    @property
    def _table_fit(self) -> Fit:
        """The fit from which the standard errors and tests of single coefficients come."""
        return self._fit

    def _compute_wald_tests(self, alpha: float) -> dict[str, FloatArray]:
        """Return the columns of `coef_table` by name, each of shape (n_coefficients,)."""
        return build_coefficient_columns(self._table_fit, alpha)

    def _build_summary(self, options: TableOptions) -> Report:
        columns = self._compute_wald_tests(options.alpha)
        tables = build_coefficient_test_tables(self._fit, columns, options)
        return build_table_summary(self._fit, tables, options)

    @property
    def bse(self) -> pd.Series[float]:
        """The standard errors of the coefficients."""
        return self._label_coefficients(self._table_fit.standard_errors)

    @property
    def tvalues(self) -> pd.Series[float]:
        """The t or z statistics: each coefficient divided by its standard error."""
        return self._label_coefficients(
            self._compute_wald_tests(0.05)[get_statistic_name(self._fit)]
        )

    @property
    def pvalues(self) -> pd.Series[float]:
        """The two-sided p-values for the null hypothesis that each coefficient is zero."""
        return self._label_coefficients(self._compute_wald_tests(0.05)["pvalue"])

    def conf_int(self, alpha: float = 0.05, *, method: str = "wald") -> pd.DataFrame:
        """Compute a confidence interval for each coefficient.

        Parameters
        ----------
        $confidence_alpha
        method : {"wald", "profile", "anderson_rubin"}
            "profile" inverts the likelihood-ratio test of each coefficient of `glm`, as R's
            `confint` does. Under separation a limit is infinite. For `ols` it equals "wald".
            "anderson_rubin" is for two-stage least squares with one endogenous regressor, which is
            then the only row. It is valid under weak instruments. That confidence set may be
            unbounded, empty (NaN) or in several parts, which `attrs["intervals"]` lists and the
            limits enclose.

        Returns
        -------
        DataFrame
            The lower limit is in column 0, and the upper limit in column 1.
        """
        validate_choice("method", method, ["wald", "profile", "anderson_rubin"])
        if method == "anderson_rubin":
            return as_report_table(build_anderson_rubin_table(self._fit, alpha))
        compute_limits = (
            self._compute_profile_limits if method == "profile" else self._compute_wald_limits
        )
        return pd.DataFrame(compute_limits(alpha), self._coefficient_labels.view())

    def _compute_wald_limits(self, alpha: float) -> FloatArray:
        table = self._compute_wald_tests(alpha)
        return np.column_stack([table["lower"], table["upper"]])

    def _compute_profile_limits(self, alpha: float) -> FloatArray:
        """Return the profile-likelihood limits, of shape (n_coefficients, 2)."""
        solver_name = (
            "two-stage least squares" if self._fit.model_spec.has_instruments else self._fit.method
        )
        raise NotAvailableError(
            f"method='profile' is for fits of glm and ols, not of {solver_name}. Use "
            f"{format_call_advice('conf_int')} for Wald intervals."
        )

    def coef_table(self, alpha: float = 0.05, *, exponentiate: bool = False) -> pd.DataFrame:
        """Tabulate the coefficients with their standard errors, tests and confidence intervals.

        Parameters
        ----------
        $confidence_alpha
        $exponentiate

        Returns
        -------
        DataFrame
            The columns are coef, se, t (z if the dispersion is known), pvalue, lower and upper.
            With CR2 standard errors, df has each coefficient's degrees of freedom.
        """
        table = pd.DataFrame(self._compute_wald_tests(alpha), self._coefficient_labels.view())
        if exponentiate:
            with np.errstate(over="ignore"):
                table[["coef", "lower", "upper"]] = np.exp(table[["coef", "lower", "upper"]])
            table.attrs["notes"] = [
                "The coefficients and confidence limits are exponentiated. The standard errors and "
                "tests are on the scale of the linear predictor."
            ]
        return as_report_table(table)

    def cov_params(self) -> pd.DataFrame:
        """Compute the estimated covariance matrix of the coefficients.

        Returns
        -------
        DataFrame
            The matrix. A coefficient without a standard error has NaN in its row and column.
        """
        if (coefficient_count := len(self._coefficient_labels)) > MAX_MOMENT_COLUMNS:
            raise NotAvailableError(
                f"The covariance matrix of {coefficient_count:,} coefficients exceeds the limit of "
                f"{MAX_MOMENT_COLUMNS:,}. Use bse or test()."
            )
        matrix = require_estimates(self._fit, "cov_params()").compute_covariance()
        matrix = matrix[np.ix_(*[self._fit.coefficient_indices] * 2)]
        is_undefined = np.isnan(self._fit.standard_errors)
        matrix[is_undefined] = matrix[:, is_undefined] = np.nan
        return pd.DataFrame(
            matrix, self._coefficient_labels.view(), self._coefficient_labels.view()
        )

    def test(
        self, hypothesis: str | list[str], *, method: str = "wald", draws: int = 9999, seed: int = 0
    ) -> pd.Series[float]:
        """Run a joint Wald test of hypotheses on the coefficients, or of whole terms.

        A nonlinear hypothesis, with products, ratios, `^`, `exp`, `log` or `sqrt` of coefficients,
        is tested by the delta method.

        Parameters
        ----------
        $hypothesis
        method : {"wald", "wild"}
            The source of the p-value: the F or chi-squared distribution, or the restricted wild
            cluster bootstrap, which is for least squares with `cluster`.
        draws : int
            The largest number of bootstrap draws.
        seed : int
            The random seed of the bootstrap.

        Returns
        -------
        Series
            F, df, df_resid and pvalue, and for a single hypothesis also estimate, se and t. If the
            dispersion is known, chi2 and z replace F and t. The bootstrap has draws for df_resid.
        """
        validate_choice("method", method, ["wald", "wild"])
        text = join_hypotheses(hypothesis)
        if method == "wild":
            return as_report_table(run_wild_test(self._fit, text, draws, seed))
        return as_report_table(run_hypothesis_test(self._fit, text))

    def test_pretrends(
        self, term: str | None = None, *, before: str | float | None = None
    ) -> pd.Series[float]:
        """Test jointly that the coefficients of an event study are zero before treatment.

        This is a Wald test with the fit's covariance.

        Parameters
        ----------
        term : str, optional
            A term such as `i(year, treat, ref=2004)`. Needed only if the model has several.
        before : number or str, optional
            The periods earlier than this one are tested. The default is the reference period.

        Returns
        -------
        Series
            The same entries as `test` gives.
        """
        return as_report_table(run_pretrend_test(EventStudy.from_fit(self._fit, term), before))

    def anova(self, type: int = 1) -> pd.DataFrame:
        """Test each term with a Wald test.

        Parameters
        ----------
        $anova_type

        Returns
        -------
        DataFrame
            The columns are df, F, df_resid and pvalue.
        """
        table = build_wald_anova_table(self._fit, type)
        table.attrs["notes"] = ["These are Wald tests."]
        return as_report_table(table)


def compute_wald_columns(result: Result) -> dict[str, FloatArray] | None:
    """Return the columns of the coefficient table of `result` by name, or None if it has none."""
    return result._compute_wald_tests(0.05) if isinstance(result, WaldResult) else None
