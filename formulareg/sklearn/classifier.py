"""The scikit-learn classifier."""

from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Self, override

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_is_fitted,
    column_or_1d,
)

from formulareg.api.fitting import design_matrices, fit
from formulareg.docstrings import expand_docstring
from formulareg.errors import (
    ConvergenceError,
    DataError,
    FormulaError,
    FormulaRegError,
)
from formulareg.families.categorical import CategoricalFamily, Ordinal
from formulareg.formula.parser import convert_formulaic_formula, parse_formula
from formulareg.formula.tree import Name
from formulareg.messages import format_count, validate_choice
from formulareg.model.fit import Fit
from formulareg.model.row_mapping import map_training_rows
from formulareg.runtime.arrays import Array
from formulareg.sklearn.base import FormulaEstimator
from formulareg.solvers import get_solver_name, make_solver
from formulareg.solvers.glm import GLM
from formulareg.solvers.settings import Solver
from formulareg.type_aliases import DataLike, FloatArray

# The decision value of a class with probability 0. It is finite, as scorers require.
_ABSENT_CLASS_DECISION = -1e30


@expand_docstring
class FormulaClassifier(ClassifierMixin, FormulaEstimator):  # type: ignore[misc]
    """A scikit-learn classifier that fits a binomial model, or for many classes a multinomial one.

    The setting `family="ordinal"` fits ordered classes. Many classes need the solver "glm".

    Parameters
    ----------
    $estimator_formula
    solver : str or Solver, optional
        An estimation method that accepts `family`, such as "ridge" or "lasso". The default is "gam"
        for a formula with a smooth, "mixed" for one with a random-effects term, and otherwise "glm".
    $env
    $time_and_panel
    $estimator_settings

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels. Of two, the second is the positive class.
    coef_, intercept_ : ndarray of shape (n_classes, n_design_columns) and (n_classes,)
        As in `LogisticRegression`, with one row for two classes. An ordinal model has a row for
        each threshold. Under separation they are large and arbitrary.
    result_ : Result
        The fitted model.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        is_glm = self.solver in (None, "glm", GLM) or isinstance(self.solver, GLM)
        tags.classifier_tags.multi_class = is_glm and self._get_setting("family") != "binomial"
        return tags

    def _get_setting(self, name: str) -> object:
        """Return the setting `name` of the estimator, or else of its solver; None if it is unset."""
        return self._get_solver_settings().get(name) or getattr(self.solver, name, None)

    def fit(
        self, X: DataLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the model to the data frame or array `X`, and return the estimator.

        `y` is the class labels, and `sample_weight` the observation weights, each of shape
        (n_rows,).
        """
        frame = self._validate_frame(X, reset=True)
        response = parse_formula(convert_formulaic_formula(self.formula)).response
        if y is None and isinstance(response, Name) and response.name in frame:
            y = frame[response.name]
        elif y is None and response is not None:
            y = self._evaluate_response(f"{response.text} ~ 1", frame)
        if y is None:
            return self._fit_frame(frame, None, None, self._build_solver(family="binomial"))
        labels = check_array(
            column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y"
        )
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        weights = np.ones(len(codes)) if sample_weight is None else np.asarray(sample_weight)
        if weights.shape == codes.shape and len(np.unique(codes[weights > 0])) == 1:
            raise DataError("y has only one class, and classification requires two.")
        solver = self._build_classifier_solver()
        if (family := getattr(solver, "family", None)) == "binomial":
            return self._fit_binary(frame, codes, sample_weight, solver)
        levels = _order_classes(y, self.classes_) if family == "ordinal" else self.classes_
        target = pd.Categorical(labels, levels, ordered=True)
        return self._fit_frame(frame, target, sample_weight, solver)

    def _evaluate_response(self, formula: str, frame: pd.DataFrame) -> ArrayLike | None:
        """Return the response of `formula`, which may be a factor such as `factor(y, levels=)`."""
        with suppress(FormulaError):
            return design_matrices(formula, frame, missing="raise", **self._formula_options)[0]
        family = "ordinal" if self._get_setting("family") == "ordinal" else "multinomial"
        null_fit = fit(
            formula, frame, GLM(family=family), missing="raise", **self._formula_options
        )._fit
        codes, _ = map_training_rows(null_fit, "fit()", attrgetter("response"))
        levels = np.array(null_fit.family.list_prediction_labels(False))
        return pd.Categorical(levels[codes.astype(int)], levels, ordered=True)

    def _build_classifier_solver(self) -> Solver:
        """Return the solver with the family for `classes_`; raise if it cannot fit that many."""
        class_count = len(self.classes_)
        family = self._get_setting("family") or ("multinomial" if class_count > 2 else "binomial")
        validate_choice("family", family, ("binomial", "multinomial", "ordinal"))
        solver = self._build_solver(family="binomial")
        if class_count > 2 and (family == "binomial" or not isinstance(solver, GLM)):
            cause = (
                "family='binomial'"
                if isinstance(solver, GLM)
                else f"solver={get_solver_name(solver)!r}"
            )
            raise DataError(
                f"Only binary classification is supported with {cause}, but y has {class_count} "
                "classes. The multinomial and ordinal families need solver='glm', which has no "
                "penalty, smooth terms or random effects. Use them, or wrap this estimator in "
                "OneVsRestClassifier."
            )
        return make_solver(solver, {"family": family})

    def _fit_binary(
        self, frame: pd.DataFrame, codes: Array, weights: ArrayLike | None, solver: Solver
    ) -> Self:
        """Fit the binomial model or, under separation, the equivalent model with two levels.

        That model follows the likelihood to its limit, so it has a probability for every new row.
        """
        separation_error = None
        try:
            solution = self._fit_frame(frame, codes, weights, solver).result_.solution
            if getattr(solution, "unbounded_mask", None) is None:
                return self
        except (DataError, ConvergenceError) as error:
            separation_error = error
        if isinstance(solver, GLM) and not solver.firth:
            is_logit = solver.link in (None, "logit")
            # An ordinal link applies to the probability of the first level.
            family, step = ("multinomial", 1) if is_logit else ("ordinal", -1)
            with suppress(FormulaRegError):  # for example, with fixed effects
                limit_solver = make_solver(solver, {"family": family})
                target = pd.Categorical(self.classes_[codes], self.classes_[::step], ordered=True)
                return self._fit_frame(frame, target, weights, limit_solver)
        if separation_error is not None:
            raise separation_error
        return self

    @override
    def _get_prediction_fit(self) -> Fit:
        # A classifier must label every row, so an aliased column has a coefficient of 0.
        fit = self.result_._fit
        if fit.has_equations:
            solution = fit.equation_solution
            part_fits = tuple(replace(part, dependencies=None) for part in solution.part_fits)
            # Without flat directions, a separated linear predictor is large but finite.
            no_directions = solution.flat_directions[:, :0]
            return replace(
                fit, solution=replace(solution, part_fits=part_fits, flat_directions=no_directions)
            )
        if fit.method == "glm" and fit.linear_solution.dependencies is not None:
            return replace(fit, solution=replace(fit.linear_solution, dependencies=None))
        return fit

    def _find_class_indices(self) -> Array:
        """Return the index in `classes_` of each level of a multinomial or ordinal `result_`."""
        levels = self.result_._fit.family.list_prediction_labels(False)
        return np.asarray(pd.Index(self.classes_).get_indexer(pd.Index(levels)))

    def _build_decision_map(self) -> tuple[FloatArray, FloatArray]:
        """Return A and b such that the decision values are A @ eta + b, for linear predictors eta.

        For an ordinal model of many classes, they are instead the link of P(y > level).
        """
        fit, class_count = self.result_._fit, len(self.classes_)
        family = fit.family
        median = family.link_functions.link(np.array([0.5]))
        if not isinstance(family, CategoricalFamily):
            return np.eye(1), -median
        indices = self._find_class_indices()
        if isinstance(family, Ordinal):
            thresholds = fit.equation_solution.constants
            if class_count > 2:
                return np.ones((len(thresholds), 1)), -thresholds
            sign = 1.0 if indices[0] == 0 else -1.0
            return np.full((1, 1), sign), -sign * (thresholds - median)
        if class_count == 2:
            return np.eye(1), np.zeros(1)
        matrix = np.zeros((class_count, len(indices) - 1))
        matrix[indices] = np.eye(len(indices))[:, 1:] - 1 / len(indices)
        is_fitted = np.isin(np.arange(class_count), indices)
        return matrix, np.where(is_fitted, 0.0, _ABSENT_CLASS_DECISION)

    def _compute_coefficients(self) -> FloatArray:
        """Return `intercept_` as the first column and `coef_` as the others."""
        check_is_fitted(self)
        fit = self.result_._fit
        equation_fits = fit.equation_fits if fit.has_equations else [fit]
        parameters = [equation_fit.linear_solution.parameters for equation_fit in equation_fits]
        matrix, constants = self._build_decision_map()
        coefficients = matrix @ np.nan_to_num(parameters)
        coefficients[:, 0] += constants
        return np.asarray(coefficients)

    @property
    def coef_(self) -> FloatArray:
        """The slopes of the design columns in `decision_function`."""
        return self._compute_coefficients()[:, 1:]

    @property
    def intercept_(self) -> FloatArray:
        """The intercepts of `decision_function`."""
        return self._compute_coefficients()[:, 0]

    def decision_function(self, X: DataLike) -> FloatArray:
        """Return the decision values for the rows of `X`.

        For two classes they have shape (n_rows,), and are the linear predictor minus its value at
        probability 0.5. Otherwise they have shape (n_rows, n_classes), and their softmax is
        `predict_proba`.
        """
        linear_predictors = self._predict_array(X, "link")
        if len(self.classes_) > 2 and isinstance(self.result_.solution.family, Ordinal):
            with np.errstate(divide="ignore"):
                return np.maximum(np.log(self.predict_proba(X)), _ABSENT_CLASS_DECISION)
        matrix, constants = self._build_decision_map()
        values = linear_predictors.reshape(-1, matrix.shape[1]) @ matrix.T + constants
        return values[:, 0] if len(self.classes_) == 2 else values

    def predict_proba(self, X: DataLike) -> FloatArray:
        """Return the probabilities of `classes_` for the rows of `X`: shape (n_rows, n_classes)."""
        predictions = self._predict_array(X)
        if predictions.ndim == 1:
            return np.column_stack([1 - predictions, predictions])
        probabilities = np.zeros((len(predictions), len(self.classes_)))
        probabilities[:, self._find_class_indices()] = predictions
        return probabilities

    def predict(self, X: DataLike) -> Array:
        """Return the most probable class for each row of `X`; raise `DataError` if undefined."""
        probabilities = self.predict_proba(X)
        if nan_count := int(np.isnan(probabilities).any(axis=1).sum()):
            raise DataError(
                f"The class is undefined for {format_count(nan_count, 'row')}, because of a "
                "missing value or separation in the training data. For separation, use "
                'solver="ridge".'
            )
        return np.asarray(self.classes_[probabilities.argmax(axis=1)])


def _order_classes(y: ArrayLike, classes: Array) -> Array:
    """Return `classes` from lowest to highest; raise `DataError` for text that has no order."""
    if isinstance(dtype := getattr(y, "dtype", None), pd.CategoricalDtype) and dtype.ordered:
        return np.asarray(classes[np.argsort(dtype.categories.get_indexer(pd.Index(classes)))])
    if len(classes) > 2 and isinstance(classes[0], str):
        raise DataError(
            "family='ordinal' needs an order, but y is text. Pass numbers, or list the classes "
            f"from lowest to highest in pd.Categorical(y, {classes.tolist()!r}, ordered=True)."
        )
    return classes
