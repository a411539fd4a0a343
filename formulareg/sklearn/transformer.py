"""The scikit-learn transformer."""

import re
from collections.abc import Collection, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import TransformerMixin
from sklearn.utils.validation import (
    check_is_fitted,
)

from formulareg.data.loading import as_source
from formulareg.design.bound_formula import BoundFormula
from formulareg.design.encoding.apply_spec import apply_to_batch
from formulareg.design.encoding.encoder import Encoder
from formulareg.design.new_rows import prepare_new_source
from formulareg.design.row_options import RowOptions
from formulareg.docstrings import expand_docstring
from formulareg.errors import (
    DataError,
)
from formulareg.messages import validate_choice
from formulareg.runtime.arrays import Array
from formulareg.sklearn.base import (
    DataFrameEstimator,
    extract_predictors,
)
from formulareg.type_aliases import DataLike, Environment, FloatArray, FormulaLike


@expand_docstring
class FormulaTransformer(TransformerMixin, DataFrameEstimator):  # type: ignore[misc]
    """A scikit-learn transformer that builds the design matrix of a formula.

    The intercept column is omitted. A row with a missing value is transformed to NaN.

    Parameters
    ----------
    formula : str or formulaic.Formula
        The model formula. Only its right-hand side is encoded.
    $env
    unseen : {"raise", "missing"}
        How to handle a factor level that is not in the training data: raise an error, or return
        NaN.
    $time_and_panel
    """

    def __init__(
        self,
        formula: FormulaLike = "~ .",
        env: Environment | None = None,
        unseen: str = "raise",
        *,
        time: str | None = None,
        panel: str | Sequence[str] | None = None,
    ) -> None:
        self.formula = formula
        self.env = env
        self.unseen = unseen
        self.time = time
        self.panel = panel

    def _check_unseen(self) -> None:
        validate_choice("value of unseen", self.unseen, ("raise", "missing"))

    def fit(self, X: DataLike, y: ArrayLike | None = None) -> Self:
        """Estimate the factor levels, spline knots and scales from `X`. `y` is ignored."""
        self._check_unseen()
        formula_rhs, frame = extract_predictors(self.formula, self._validate_frame(X, reset=True))
        source = as_source(frame)
        bound_formula, design = BoundFormula.from_formula(
            f"~ {formula_rhs}", source, RowOptions(time=self.time, panel=self.panel), env=self.env
        ).fit_design()
        self.blueprint_, self._row_options = design.model_spec, bound_formula.options
        self.shares_ = (
            design.compute_level_proportions() if design.model_spec.has_averaged_levels else None
        )
        return self

    def transform(self, X: DataLike) -> FloatArray:
        """Return the design matrix of `X`, of shape (n_rows, n_columns)."""
        self._check_unseen()
        source, model_spec = as_source(self._validate_frame(X, reset=False)), self.blueprint_
        source = prepare_new_source(source, model_spec, self._row_options, model_spec.predictors)
        encoder = Encoder(model_spec, with_response=False, level_proportions=self.shares_)
        batch = source.load_batch(model_spec.predictors)
        return apply_to_batch(
            encoder, batch, lambda block: block.values[:-1], model_spec.column_count, self.unseen
        ).T

    def get_feature_names_out(self, input_features: Collection[str] | None = None) -> Array:
        """Return the column labels of the design matrix.

        If the transformer was fitted to an array, `input_features` replaces x0, x1 and so on.
        """
        check_is_fitted(self)
        labels, names = self.blueprint_.labels, self._get_input_names()
        if input_features is not None and list(input_features) != names:
            if hasattr(self, "feature_names_in_"):
                raise DataError("input_features is not equal to feature_names_in_.")
            if len(input_features) != len(names):
                raise DataError(
                    f"input_features should have length equal to the number of features, "
                    f"{len(names)}, not {len(input_features)}."
                )
            name_mapping = dict(zip(names, map(str, input_features), strict=True))
            labels = [
                re.sub(r"\bx\d+\b", lambda match: name_mapping.get(match[0], match[0]), label)
                for label in labels
            ]
        return np.array(labels, dtype=object)
