"""The scikit-learn regressor."""

from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    column_or_1d,
)

from formulareg.api.fitting import design_matrices
from formulareg.docstrings import expand_docstring
from formulareg.errors import (
    DataError,
)
from formulareg.formula.parser import convert_formulaic_formula, parse_formula
from formulareg.formula.tree import Name
from formulareg.sklearn.base import FormulaEstimator
from formulareg.type_aliases import DataLike, FloatArray


@expand_docstring
class FormulaRegressor(RegressorMixin, FormulaEstimator):  # type: ignore[misc]
    """A scikit-learn regressor that fits a formula with any formulareg solver.

    Parameters
    ----------
    $estimator_formula
    solver : str or Solver, optional
        The estimation method, such as "lasso". The default is "gam" for a formula with a smooth,
        "mixed" for one with a random-effects term, and otherwise "ols", or "glm" with `family`.
    $env
    $time_and_panel
    $estimator_settings

    Attributes
    ----------
    result_ : Result
        The fitted model.
    """

    def fit(
        self, X: DataLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the model to the data frame or array `X`, and return the estimator.

        `y` is the response, and `sample_weight` the observation weights, each of shape (n_rows,).
        """
        frame, target = self._validate_frame(X, reset=True), None
        if y is not None:
            ensure_all_finite = not hasattr(X, "columns") or "allow-nan"
            y = check_array(
                y, ensure_2d=False, dtype=float, ensure_all_finite=ensure_all_finite, input_name="y"
            )
            check_consistent_length(frame, target := column_or_1d(y, warn=True))
            self._check_scale(frame, target)
        return self._fit_frame(frame, target, sample_weight, self._build_solver())

    def _check_scale(self, frame: pd.DataFrame, y: FloatArray) -> None:
        """Raise `DataError` if the formula transforms its response and `y` is not that transform.

        Predictions are on the scale of the left-hand side, and scikit-learn compares them to `y`.
        """
        response = parse_formula(convert_formulaic_formula(self.formula)).response
        if response is None or isinstance(response, Name):
            return
        if any(isinstance(node, Name) and node.name in frame for node in response.iter_nodes()):
            options = self._formula_options
            if self.time == "index" and "index" not in frame:
                options["time"] = frame.index  # the rows are renumbered below
            values, _ = design_matrices(
                f"{response.text} ~ 1", frame.reset_index(drop=True), **options
            )
            if values is not None and np.allclose(values, y[values.index]):
                return
        raise DataError(
            f"y differs from the formula's response, {response.text}. Pass the transformed values "
            "as y with a one-sided formula, or use TransformedTargetRegressor."
        )

    def predict(self, X: DataLike) -> FloatArray:
        """Return the predicted response for the rows of `X`, of shape (n_rows,)."""
        return self._predict_array(X)
