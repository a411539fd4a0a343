"""The members that the results of models with a family share."""

from __future__ import annotations

from functools import partial

import pandas as pd

from formulareg.errors import NotAvailableError
from formulareg.model.likelihoods import compute_signed_residuals
from formulareg.model.row_mapping import map_training_rows
from formulareg.results.wald import WaldResult


class FamilyResult(WaldResult):
    """A fitted model with a family and a link. With a zero part, they are those of the counts."""

    @property
    def family(self) -> str:
        """The name of the response distribution."""
        return self._fit.family.name

    @property
    def link(self) -> str:
        """The name of the link function."""
        return self._fit.family.link

    @property
    def theta(self) -> float:
        """The shape parameter of a negative binomial, whose variance is `mu + mu ** 2 / theta`."""
        if self.family != "negative_binomial":
            raise NotAvailableError(
                f"theta is a parameter of the negative_binomial family, but family is {self.family!r}."
            )
        return self._get_theta()

    def _get_theta(self) -> float:
        return float(vars(self._fit.family)["theta"])


class GeneralizedResult(FamilyResult):
    """A model with one linear predictor. Deviances and residuals are conditional on random effects."""

    @property
    def deviance(self) -> float:
        """The residual deviance.

        It is twice the log-likelihood ratio of the saturated model to this model, times the
        dispersion.
        """
        return self._fit.statistics.likelihoods.deviance

    @property
    def null_deviance(self) -> float:
        """The deviance of the null model, which has only a constant and any offset."""
        return self._fit.statistics.likelihoods.null_deviance

    @property
    def pearson_chi2(self) -> float:
        """The Pearson chi-squared statistic: the sum of the squared Pearson residuals."""
        return self._fit.statistics.likelihoods.pearson_chi2

    def _compute_signed_residuals(self, type_index: int) -> pd.Series[float]:
        """Return the deviance residuals for `type_index` 0, or the Pearson residuals for 1."""
        values, index = map_training_rows(
            self._fit, "Computing residuals", partial(compute_signed_residuals, self.solution)
        )
        return pd.Series(values[type_index], index)

    @property
    def resid_deviance(self) -> pd.Series[float]:
        """The deviance residuals: the signed square root of each row's deviance contribution."""
        return self._compute_signed_residuals(0)

    @property
    def resid_pearson(self) -> pd.Series[float]:
        """The Pearson residuals: each residual over its standard deviation at unit dispersion."""
        return self._compute_signed_residuals(1)

    @property
    def resid_response(self) -> pd.Series[float]:
        """The response residuals, observed minus fitted. This is an alias of `resid`."""
        return self.resid
