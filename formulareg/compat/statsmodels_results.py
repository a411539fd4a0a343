"""Subclasses of statsmodels results that predict and pickle without parsing the formula.

statsmodels cannot parse formulareg's formulas, so new data is encoded by the exported model spec.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from statsmodels.base.data import PandasData
from statsmodels.genmod.generalized_linear_model import GLM, GLMResults
from statsmodels.regression.linear_model import (
    WLS,
    OLSResults,
    PredictionResults,
    RegressionResults,
)

from formulareg.type_aliases import FloatArray

# New data as statsmodels accepts it, by duck typing: a table of any library, a mapping, a Series
# for one row, a design matrix, or None for the training rows.
type _Exog = Any
type _Predictions = FloatArray | pd.Series


class ExportedData(PandasData):  # type: ignore[misc]
    """Model data that keeps its model spec when pickled.

    The base class drops the spec and parses the formula again when it is unpickled.
    """

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__


class _ExportedResultsMixin:
    """Encoding of new data and writable fit criteria, shared by all exported results."""

    model: WLS | GLM
    # Writable, because statsmodels computes these by other conventions for some families.
    llf = aic = bic = np.nan

    def _encode_rows(self, exog: _Exog, transform: bool) -> tuple[_Exog, FloatArray | None]:
        """Return the design matrix of `exog` and the formula's offset.

        `exog` is taken to be a design matrix already, and the offset is None, if `transform` is
        False, if it is not a table, or if its columns are exactly those of the design matrix.
        """
        is_table = isinstance(exog, Mapping | pd.Series) or hasattr(exog, "columns")
        if not (transform and is_table):
            return exog, None
        if self.model.exog_names == list(exog.keys() if hasattr(exog, "keys") else exog.columns):
            return pd.DataFrame([exog]) if isinstance(exog, pd.Series) else pd.DataFrame(exog), None
        return self.model.data.model_spec.encode_rows(exog)  # type: ignore[no-any-return]


class _ExportedLinearResultsMixin(_ExportedResultsMixin):
    """Prediction for OLS and WLS, which adds the offset that these statsmodels models lack."""

    def predict(
        self, exog: _Exog = None, transform: bool = True, *args: object, **kwargs: object
    ) -> _Predictions:
        exog, offset = self._encode_rows(exog, transform)
        predicted: _Predictions = RegressionResults.predict(self, exog, False, *args, **kwargs)
        return predicted if offset is None else predicted + offset

    def get_prediction(
        self, exog: _Exog = None, transform: bool = True, *args: object, **kwargs: object
    ) -> PredictionResults:
        exog, offset = self._encode_rows(exog, transform)
        prediction = RegressionResults.get_prediction(self, exog, False, *args, **kwargs)
        prediction.predicted = prediction.predicted + (0 if offset is None else offset)
        df = self.df_resid_inference  # type: ignore[attr-defined]
        prediction.df, prediction.dist_args = df, (df,)
        return prediction


class ExportedOLSResults(_ExportedLinearResultsMixin, OLSResults):  # type: ignore[misc]
    """Exported results of an unweighted least-squares fit."""


class ExportedWLSResults(_ExportedLinearResultsMixin, RegressionResults):  # type: ignore[misc]
    """Exported results of a weighted least-squares fit."""


class ExportedGLMResults(_ExportedResultsMixin, GLMResults):  # type: ignore[misc]
    """Exported results of a generalized linear model."""

    bic_llf = np.nan

    def predict(
        self, exog: _Exog = None, transform: bool = True, *args: object, **kwargs: object
    ) -> _Predictions:
        """Predict for `exog`. An `offset` keyword replaces the formula's offset."""
        exog, offset = self._encode_rows(exog, transform)
        predicted: _Predictions = GLMResults.predict(
            self, exog, False, *args, **{"offset": offset} | kwargs
        )
        return predicted

    def get_prediction(
        self,
        exog: _Exog = None,
        exposure: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        transform: bool = True,
        *args: object,
        **kwargs: object,
    ) -> object:
        """Predict for `exog`, with standard errors. `offset` replaces the formula's offset."""
        exog, formula_offset = self._encode_rows(exog, transform)
        offset = formula_offset if offset is None else offset
        return GLMResults.get_prediction(self, exog, exposure, offset, False, *args, **kwargs)
