"""The validation, parameters and fitting that the scikit-learn estimators share."""

from collections.abc import Sequence
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    validate_data,
)

from formulareg.api.fitting import fit
from formulareg.errors import DataError, emit_warning
from formulareg.formula.parser import convert_formulaic_formula, parse_formula
from formulareg.formula.tree import Name, collect_names
from formulareg.model.evaluation import build_prediction_job
from formulareg.model.fit import Fit
from formulareg.results.base import Result
from formulareg.runtime.arrays import Array
from formulareg.solvers import make_solver
from formulareg.solvers.default_solver import choose_solver, resolve_solver
from formulareg.solvers.settings import Solver
from formulareg.type_aliases import DataLike, Environment, FloatArray, FormulaLike

_TARGET_COLUMN = "(target)"
_MISSING_LAG_WARNING = (
    "A prediction is NaN where X lacks the row that a lag or lead refers to, as at the start of a "
    "test fold. Include those rows in X, compute the lags before splitting with fr.transform, or "
    "use fr.cross_validate."
)
_ESTIMATOR_PARAMETERS = ("formula", "solver", "env", "time", "panel")


class _ConvertibleTable(Protocol):
    """A Polars or Arrow table."""

    def to_pandas(self) -> pd.DataFrame: ...


class DataFrameEstimator(BaseEstimator):  # type: ignore[misc]
    """Base class of estimators that convert their input to a DataFrame with named columns."""

    def _validate_frame(self, x: DataLike, reset: bool) -> pd.DataFrame:
        """Validate `x` and return it as a DataFrame. The columns of an array are x0, x1 and so on.

        With `reset`, record the input features. Otherwise the estimator must be fitted.
        """
        if not reset:
            check_is_fitted(self)
        if hasattr(x, "to_pandas"):
            x = _convert_frame(x)
        if isinstance(x, pd.DataFrame) and all(isinstance(name, str) for name in x.columns):
            if reset:
                validate_data(self, x, skip_check_array=True)
                return x
            # Columns are found by name, so new data may omit those that the formula does not use.
            if hasattr(self, "feature_names_in_") or set(x) & set(self._get_input_names()):
                return x
        array = validate_data(self, x, reset=reset)
        return pd.DataFrame(array, columns=self._get_input_names())

    def _get_input_names(self) -> list[str]:
        default_names = (f"x{index}" for index in range(self.n_features_in_))
        return list(getattr(self, "feature_names_in_", default_names))


def _convert_frame(table: _ConvertibleTable) -> pd.DataFrame:
    """Convert a Polars or Arrow table to pandas, and sort the categories of unordered factors.

    `to_pandas` lists them in order of appearance, so the reference level would depend on row order.
    """
    frame = table.to_pandas()
    for name, column in frame.select_dtypes("category").items():
        if not column.cat.ordered:
            frame[name] = column.cat.reorder_categories(sorted(column.cat.categories))
    return frame


def broadcast_weights(sample_weight: ArrayLike | None, row_count: int) -> FloatArray | None:
    """Return `sample_weight` as an array, in which a scalar is repeated `row_count` times."""
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight)
    return weights if weights.ndim else np.full(row_count, weights)


def extract_predictors(formula: FormulaLike, frame: pd.DataFrame) -> tuple[str, pd.DataFrame]:
    """Return the right-hand side of `formula`, and `frame` without response-only columns.

    Dropping those columns keeps them out of the expansion of `.`.
    """
    parsed = parse_formula(convert_formulaic_formula(formula))
    response_names = collect_names([parsed.response] if parsed.response else [])
    predictor_names = collect_names([parsed.predictors])
    formula_rhs = parsed.format_with_sides("", parsed.predictors.text).removeprefix("~ ")
    return formula_rhs, frame.drop(columns=list(response_names - predictor_names), errors="ignore")


class FormulaEstimator(DataFrameEstimator):
    """Base class of estimators that expose the settings of any solver as their parameters."""

    def __init__(
        self,
        formula: FormulaLike = "~ .",
        solver: str | type[Solver] | Solver | None = None,
        env: Environment | None = None,
        *,
        time: str | None = None,
        panel: str | Sequence[str] | None = None,
        **settings: object,
    ) -> None:
        self.formula = formula
        self.solver = solver
        self.env = env
        self.time = time
        self.panel = panel
        self._declared_parameters: frozenset[str] = frozenset()
        self.set_params(**settings)

    def _get_solver_settings(self) -> dict[str, object]:
        """Return the attributes that are solver settings.

        Private attributes, fitted attributes (with a trailing underscore) and patched methods are
        excluded, unless they were set through `set_params`.
        """

        def is_parameter(name: str) -> bool:
            is_public_attribute = name == name.strip("_") and not hasattr(type(self), name)
            return is_public_attribute or name in self._declared_parameters

        return {
            name: value
            for name, value in vars(self).items()
            if is_parameter(name) and name not in _ESTIMATOR_PARAMETERS
        }

    def get_params(self, deep: bool = True) -> dict[str, object]:
        """Return the estimator's parameters and the solver settings by name. `deep` is ignored."""
        params = {name: getattr(self, name) for name in _ESTIMATOR_PARAMETERS}
        return params | self._get_solver_settings()

    def set_params(self, **params: object) -> Self:
        """Set estimator parameters or solver settings from `params`, and return the estimator."""
        params = {name.removeprefix("solver__"): value for name, value in params.items()}
        for name, value in params.items():
            setattr(self, name, value)
        # Record the names, because a setting such as `lambda_` looks like a fitted attribute.
        self._declared_parameters = self._declared_parameters.union(params)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "result_")

    @property
    def _formula_options(self) -> dict[str, Any]:
        """The keyword arguments of every call that evaluates the formula."""
        return {"time": self.time, "panel": self.panel, "env": self.env}

    def _build_solver(self, **fixed_settings: object) -> Solver:
        settings = self._get_solver_settings() | fixed_settings
        if self.solver is None:
            return make_solver(choose_solver(self.formula, settings, self.env), settings)
        return make_solver(resolve_solver(self.solver, self.formula, self.env), settings)

    def _fit_frame(
        self,
        frame: pd.DataFrame,
        y: Array | pd.Categorical | None,
        weights: ArrayLike | None,
        solver: Solver,
    ) -> Self:
        """Fit the formula to `frame` and set `result_`. If given, `y` replaces its response."""
        formula = self.formula
        response = parse_formula(convert_formulaic_formula(self.formula)).response
        if y is not None:
            check_consistent_length(frame, y)
            formula_rhs, frame = extract_predictors(formula, frame)
            response_name = response.name if isinstance(response, Name) else _TARGET_COLUMN
            formula = f"`{response_name.replace('`', '``')}` ~ {formula_rhs}"
            frame = frame.assign(**{response_name: y})
        elif response is None:
            raise DataError(
                f"With no response in its formula, {type(self).__name__} requires y to be passed, "
                "but the target y is None."
            )
        weights = broadcast_weights(weights, len(frame))
        self.result_: Result = fit(formula, frame, solver, weights=weights, **self._formula_options)
        return self

    def _get_prediction_fit(self) -> Fit:
        return self.result_._fit

    def _predict_array(self, x: DataLike, scale: str | None = None) -> FloatArray:
        frame = self._validate_frame(x, reset=False)
        # Unlike `Result.predict`, this does not warn of extrapolation, as folds often extrapolate.
        job = build_prediction_job(
            self._get_prediction_fit(), frame, None, None, "raise", None, scale
        )
        predictions = np.asarray(job.source.map_rows(job.columns, job.task).to_numpy(copy=True))
        lag_spec = self.result_._fit.model_spec.lag_spec
        if lag_spec is not None and lag_spec.shifts and np.isnan(predictions).any():
            emit_warning(_MISSING_LAG_WARNING)
        return predictions
