"""Prediction and influence objects that follow the statsmodels interface."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from formulareg.decorators import wrap_public_members
from formulareg.errors import NotAvailableError
from formulareg.model.fit import Fit
from formulareg.model.prediction import compute_t_quantile
from formulareg.type_aliases import FloatArray


@wrap_public_members
@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """Predictions and their standard errors, with the interface of statsmodels.

    Attributes
    ----------
    row_labels : Index of shape (n_rows,)
        The labels of the predicted rows.
    predicted_mean : ndarray of shape (n_rows,)
        The predicted mean response.
    se_mean : ndarray of shape (n_rows,)
        The standard error of the predicted mean.
    se_obs : ndarray of shape (n_rows,)
        The standard error for a new observation, which includes the residual variance.
    """

    _fit: Fit
    row_labels: pd.Index
    predicted_mean: FloatArray
    se_mean: FloatArray
    se_obs: FloatArray

    @classmethod
    def from_intervals(
        cls, fit: Fit, confidence_table: pd.DataFrame, prediction_table: pd.DataFrame
    ) -> Prediction:
        """Recover the standard errors from the widths of 95% confidence and prediction intervals.

        Each table has the columns "fit", "lower" and "upper".
        """
        require_common_df(fit, "get_prediction()")
        width_per_se = 2 * compute_t_quantile(fit, 0.05)
        standard_errors = [
            ((table["upper"] - table["lower"]) / width_per_se).to_numpy()
            for table in (confidence_table, prediction_table)
        ]
        return cls(
            fit, confidence_table.index, confidence_table["fit"].to_numpy(), *standard_errors
        )

    def conf_int(self, obs: bool = False, alpha: float = 0.05) -> FloatArray:
        """Return the lower and upper bounds at level 1 - `alpha`, of shape (n_rows, 2).

        The interval is for a new observation if `obs` is True, and otherwise for the mean.
        """
        half_width = compute_t_quantile(self._fit, alpha) * (self.se_obs if obs else self.se_mean)
        return np.asarray(self.predicted_mean[:, None] + np.outer(half_width, [-1, 1]))

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Tabulate the mean, its standard error and both intervals at level 1 - `alpha`."""
        intervals = self.conf_int(False, alpha), self.conf_int(True, alpha)
        column_names = [
            "mean",
            "mean_se",
            "mean_ci_lower",
            "mean_ci_upper",
            "obs_ci_lower",
            "obs_ci_upper",
        ]
        values = np.column_stack([self.predicted_mean, self.se_mean, *intervals])
        return pd.DataFrame(values, self.row_labels, column_names)


class Influence:
    """Influence diagnostics, with the attribute names of statsmodels' `OLSInfluence`.

    Every array has shape (n_rows,).

    Attributes
    ----------
    hat_matrix_diag : ndarray
        The leverages.
    resid_studentized, resid_studentized_internal : ndarray
        The internally studentized (standardized) residuals.
    resid_studentized_external : ndarray
        The externally studentized residuals.
    cooks_distance : tuple of (ndarray, ndarray)
        Cook's distances and their upper-tail probabilities under F(rank, nobs - rank).
    dffits, dffits_internal : tuple of (ndarray, float)
        DFFITS from the externally and the internally studentized residuals, each with the
        threshold 2 * sqrt(rank / nobs).
    resid_press : ndarray
        The leave-one-out residuals, residual / (1 - leverage).
    """

    def __init__(
        self, table: pd.DataFrame, residuals: pd.Series[float], rank: int, nobs: int
    ) -> None:
        self._table = table
        cooks_distance, leverage = table["cooks_d"].to_numpy(), table["leverage"].to_numpy()
        self.hat_matrix_diag = leverage
        self.resid_studentized = self.resid_studentized_internal = table["standardized"].to_numpy()
        self.resid_studentized_external = table["studentized"].to_numpy()
        self.cooks_distance = cooks_distance, special.fdtrc(rank, nobs - rank, cooks_distance)
        threshold = 2 * (rank / nobs) ** 0.5
        self.dffits = table["dffits"].to_numpy(), threshold
        dffits_internal = np.sign(self.resid_studentized) * np.sqrt(cooks_distance * rank)
        self.dffits_internal = dffits_internal, threshold
        with np.errstate(all="ignore"):
            self.resid_press = residuals.to_numpy() / (1 - leverage)

    def summary_frame(self) -> pd.DataFrame:
        """Tabulate the diagnostics under statsmodels' column names, without its DFBETAS columns."""
        statsmodels_names = {
            "standardized": "standard_resid",
            "leverage": "hat_diag",
            "studentized": "student_resid",
        }
        table = self._table.rename(columns=statsmodels_names).assign(
            dffits_internal=self.dffits_internal[0]
        )
        return table[
            ["cooks_d", "standard_resid", "hat_diag", "dffits_internal", "student_resid", "dffits"]
        ]


def require_common_df(fit: Fit, purpose: str) -> None:
    """Raise `NotAvailableError` for a CR2 fit, whose tests statsmodels cannot represent."""
    if fit.linearized_solution.cluster_df is not None:
        raise NotAvailableError(
            f"{purpose} is not available with cov_type='CR2', because statsmodels uses the same "
            "degrees of freedom for every estimate. Use this fit's own tests and predictions."
        )
