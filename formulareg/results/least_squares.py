"""What the results of ordinary and two-stage least squares share, with the names of statsmodels."""

from __future__ import annotations

import pandas as pd

from formulareg.errors import NotAvailableError
from formulareg.reporting.render.tables import Cell
from formulareg.results.linearized import LinearizedResult
from formulareg.type_aliases import DataLike, RowValues
lazy from formulareg.compat.statsmodels_adapters import Prediction

# The attribute for each statistic that the maketables package can request.
_MAKETABLES_STATISTICS = {
    "N": "nobs",
    "r2": "rsquared",
    "adj_r2": "rsquared_adj",
    "ll": "llf",
    "se_type": "cov_type",
    **{name: name for name in ("aic", "bic", "fvalue", "f_pvalue", "df_model", "df_resid")},
}


class LeastSquaresResult(LinearizedResult):
    """A linear model with sums of squares and an overall F test."""

    @property
    def k_constant(self) -> int:
        """1 if the columns span a constant, with or without an explicit intercept; otherwise 0."""
        return int(self._fit.statistics.spans_constant)

    @property
    def ssr(self) -> float:
        """The weighted residual sum of squares."""
        return self.solution.ssr

    @property
    def centered_tss(self) -> float:
        """The weighted total sum of squares of the response about its mean."""
        return self._statistics.compute_tss(centered=True)

    @property
    def uncentered_tss(self) -> float:
        """The weighted total sum of squares of the response about zero."""
        return self._statistics.compute_tss(centered=False)

    @property
    def mse_resid(self) -> float:
        """The residual mean square. This is an alias of `scale`."""
        return self.scale

    @property
    def rsquared(self) -> float:
        """R², the proportion of variance explained; uncentered if the columns span no constant."""
        return self._statistics.rsquared

    @property
    def rsquared_adj(self) -> float:
        """R², adjusted for the degrees of freedom of the model."""
        return self._statistics.rsquared_adj

    @property
    def rsquared_within(self) -> float:
        """The within R²: the proportion of variance explained after removing the fixed effects."""
        if self.solution.absorbed_effects is None:
            raise NotAvailableError(
                "rsquared_within needs a model with fixed effects, such as y ~ x | firm."
            )
        return self._statistics.rsquared_within

    @property
    def fvalue(self) -> float:
        """The overall F statistic, which tests the model against one with only a constant.

        With robust standard errors, it is a Wald statistic.
        """
        return self._statistics.fvalue

    @property
    def f_pvalue(self) -> float:
        """The p-value of the overall F test."""
        return self._statistics.f_pvalue

    def _get_comparison_statistics(self) -> dict[str, Cell]:
        statistics = super()._get_comparison_statistics()
        if self.solution.absorbed_effects:
            statistics["Within R-squared"] = self.rsquared_within
        return statistics | {"Adj. R-squared": self.rsquared_adj}

    def get_prediction(
        self, exog: DataLike | None = None, weights: RowValues | None = None
    ) -> Prediction:
        """Compute predictions and their standard errors, with the interface of statsmodels.

        Parameters
        ----------
        exog : DataFrame, mapping or path, optional
            The rows to predict. The default is the training rows.
        weights : float, str or array, optional
            The weights of the observations, for prediction intervals. The default is the weights
            of the fit if `exog` is None, and otherwise 1.

        Returns
        -------
        Prediction
            An object with predicted_mean, se_mean, se_obs, conf_int() and summary_frame().
        """
        if exog is None and weights is None:
            weights = self._fit.options.weights
        confidence_table = self.predict(exog, interval="confidence")
        return Prediction.from_intervals(
            self._fit, confidence_table, self.predict(exog, interval="prediction", weights=weights)
        )

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        names = {"coef": "b", "pvalue": "p", "lower": "ci95l", "upper": "ci95u"}
        return self.coef_table().dropna(subset="coef").rename(columns=names)

    def __maketables_stat__(self, key: str) -> object:
        if key in _MAKETABLES_STATISTICS:
            return getattr(self, _MAKETABLES_STATISTICS[key], None)
        return self.scale**0.5 if key == "rmse" else None

    @property
    def __maketables_depvar__(self) -> str:
        return self._fit.response_label

    @property
    def __maketables_vcov_info__(self) -> dict[str, str]:
        return {"vcov_type": self.cov_type}
