"""`Fit`, the fitted model behind every result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from formulareg.design.bound_formula import BoundFormula
from formulareg.design.design import Design
from formulareg.design.row_options import RowOptions
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.design.survey_weights import has_survey_weights, scale_to_effective_size
from formulareg.design.term_columns import Term
from formulareg.errors import NotAvailableError, SettingError
from formulareg.estimation.covariance.linearized_solution import LinearizedSolution
from formulareg.estimation.estimates import Estimates
from formulareg.estimation.multi_equation.solution import MultiEquationSolution
from formulareg.estimation.problem import Problem
from formulareg.estimation.solution import Linear, Solution
from formulareg.families.family import Family
from formulareg.model.back_transform import format_node_label, unwrap_categorical_response
from formulareg.model.prediction import Predictor
from formulareg.model.training_statistics import TrainingStatistics
from formulareg.solvers.declarations import get_family_class
from formulareg.solvers.selection.search_record import SelectionRecord
from formulareg.solvers.settings import Solver
from formulareg.type_aliases import FloatArray, IndexArray


class LossLabels(NamedTuple):
    """The names of a loss: as the column of its total and of its mean, and in charts."""

    total_column: str
    mean_column: str
    mean_label: str


_SQUARED_ERROR_LABELS = LossLabels("ssr", "mse", "Mean squared error")
_DEVIANCE_LABELS = LossLabels("deviance", "deviance", "Mean deviance")


@dataclass(frozen=True, eq=False)
class TrainingContext:
    """The input of a fit: the bound formula, its design, the solver and any selection record."""

    bound_formula: BoundFormula
    design: Design
    solver: Solver
    search: SelectionRecord | None = None

    def scale_survey_weights(self) -> TrainingContext:
        """Return a context whose survey weights are rescaled to the effective sample size.

        This applies only to a binomial response whose solver would count the weights as trials.
        Otherwise return `self`.
        """
        uses_trials = getattr(self.solver, "treats_weights_as_trials", False)
        if (
            uses_trials
            and get_family_class(self.solver).has_trials
            and has_survey_weights(self.design)
        ):
            return replace(self, design=scale_to_effective_size(self.design))
        return self


@dataclass(frozen=True, eq=False)
class Fit:
    """A fitted model: a `ModelSpec`, a `Solution` and, unless it was loaded, its training data.

    A method that takes `purpose` needs the training data; see `require_training_data`.

    Attributes
    ----------
    model_spec : ModelSpec
        The fitted encoding of the formula's terms as design columns.
    solution : Solution
        The solver's result, which predicts from those columns.
    method : str
        The name of the solver.
    nobs : int
        The reported number of observations.
    data_notes : tuple of str
        Notes for the summary about the rows and terms that were used.
    options : RowOptions
        The options that select, weight and group the rows.
    settings : mapping or None
        The solver's settings by name. None if the model was saved in a format without them.
    training : TrainingContext or None
        None for a loaded model.
    search : SelectionRecord or None
        The model selection that chose the formula's terms, if any.
    stored_statistics : mapping
        Values of `statistics` by name, which stand in for the training data of a loaded model.
    statistics_class, predictor_class : type
        The classes that compute `statistics` and predictions, which a subclass can replace.
    """

    model_spec: ModelSpec
    solution: Solution
    method: str
    nobs: int
    data_notes: tuple[str, ...]
    options: RowOptions
    settings: Mapping[str, object] | None
    training: TrainingContext | None = None
    search: SelectionRecord | None = None
    stored_statistics: Mapping[str, object] = field(default_factory=dict)

    statistics_class: ClassVar[type[TrainingStatistics]] = TrainingStatistics
    predictor_class: ClassVar[type[Predictor]] = Predictor

    def require_training_data(self, purpose: str) -> TrainingContext:
        """Return `training`, after checking that its source has not changed since the fit.

        Raises `NotAvailableError` for a loaded model, with a message whose subject is `purpose`.
        """
        if self.training is None:
            raise NotAvailableError(
                f"{purpose} requires the training rows, which a saved model does not contain. "
                "Refit the model."
            )
        self.training.design.rows.check_unchanged()
        return self.training

    def check_link_scale(self) -> None:
        """Raise `SettingError` unless the fit has a family, which `scale="link"` requires."""
        if not (self.is_generalized or (self.settings or {}).get("family")):
            raise SettingError(
                f"scale='link' requires a generalized linear model, and this {self.method} fit has "
                "no link function. Omit scale."
            )

    def get_reported_design(self, purpose: str) -> Design:
        """Return the training design without fixed-effect singletons, which are not reported."""
        return self.require_training_data(purpose).design.without_singletons

    def build_problem(self, purpose: str) -> Problem:
        """Return a new `Problem` on the full training design, including any singletons."""
        return Problem(self.require_training_data(purpose).design, self.method)

    @property
    def population_fit(self) -> Fit:
        """The fit with its random effects at zero, whose design has only the fixed effects."""
        if not self.model_spec.random_groups:
            return self
        model_spec, training = self.model_spec.drop_random_effects(), self.training
        if training is not None:
            training = replace(training, design=replace(training.design, model_spec=model_spec))
        return replace(self, model_spec=model_spec, training=training)

    def ignore_groups(self) -> Fit:
        """Return a fit that predicts every row as if its random-effects groups were new."""
        return replace(self, model_spec=self.model_spec.ignore_groups())

    @property
    def has_coefficients(self) -> bool:
        """Whether `linear_solution` is available."""
        return isinstance(self.solution, Linear)

    @cached_property
    def estimates(self) -> Estimates | None:
        """The parameters with their covariance, or None if the fit has no covariance."""
        return self.solution.build_estimates(self.model_spec)

    @property
    def is_linearized(self) -> bool:
        """Whether `linearized_solution` has the sums of squares and leverages of the design."""
        return self.has_cov_type and not self.model_spec.has_instruments

    @property
    def has_cov_type(self) -> bool:
        """Whether `linearized_solution`, with the name of its covariance estimator, is available."""
        return isinstance(self.solution, LinearizedSolution)

    @property
    def is_search_repeatable(self) -> bool:
        """Whether model selection chose the terms and can be repeated on resampled rows."""
        return self.search is not None and self.has_coefficients and not self.model_spec.smooths

    @cached_property
    def statistics(self) -> TrainingStatistics:
        """The statistics on the training rows."""
        # The copy avoids a reference cycle, which would delay freeing the training data.
        return self.statistics_class(replace(self))

    @property
    def loss_labels(self) -> LossLabels:
        """The names in tables and charts of the loss by which the fit is judged."""
        return _DEVIANCE_LABELS if self.is_generalized else _SQUARED_ERROR_LABELS

    @property
    def linear_solution(self) -> Linear:
        """`solution` narrowed to `Linear`. Requires `has_coefficients`."""
        if self.has_equations:
            self.equation_solution.family.reject_single_predictor()
        assert isinstance(self.solution, Linear)
        return self.solution

    @property
    def has_equations(self) -> bool:
        """Whether `equation_solution` is available: the likelihood has several linear predictors."""
        return isinstance(self.solution, MultiEquationSolution)

    @property
    def equation_solution(self) -> MultiEquationSolution:
        """`solution` narrowed to `MultiEquationSolution`. Requires `has_equations`."""
        assert isinstance(self.solution, MultiEquationSolution)
        return self.solution

    @property
    def has_parameters(self) -> bool:
        """Whether `parametric_solution`, and so `coefficients`, is available."""
        return self.has_coefficients or self.has_equations

    @property
    def parametric_solution(self) -> Linear | MultiEquationSolution:
        """`solution` narrowed to the types with coefficients. Requires `has_parameters`."""
        assert isinstance(self.solution, Linear | MultiEquationSolution)
        return self.solution

    @cached_property
    def equation_fits(self) -> list[Fit]:
        """Each equation as a fit with one linear predictor. Requires `has_equations`."""
        solution, fits = self.equation_solution, []
        for index, equation in enumerate(solution.family.equations):
            part, training = self.model_spec.parts[equation.part_index], self.training
            if training is not None:
                training = replace(training, design=replace(training.design, model_spec=part))
            fit = replace(self, model_spec=part, training=training, stored_statistics={})
            fits.append(replace(fit, solution=solution.extract_equation(index)))
        return fits

    @property
    def part_fits(self) -> list[Fit]:
        """A fit with one linear predictor for each design: the main one, then any zero part."""
        return self.equation_fits[: len(self.model_spec.parts)] if self.has_equations else [self]

    @property
    def robust_cov_type(self) -> str | None:
        """The name of the sandwich estimator of the covariance, or None if there is none."""
        solution = self.solution
        if isinstance(solution, LinearizedSolution | MultiEquationSolution) and solution.is_robust:
            return solution.cov_type
        return None

    @property
    def linearized_solution(self) -> LinearizedSolution:
        """`solution` narrowed to `LinearizedSolution`. Requires `has_cov_type`."""
        assert isinstance(self.solution, LinearizedSolution)
        return self.solution

    @cached_property
    def coefficients(self) -> FloatArray:
        """The intercept, if any, and the slopes, of shape (n_coefficients,); NaN if undefined."""
        solution = self.parametric_solution
        return solution.mask_undefined(solution.parameters)[self.coefficient_indices]

    @cached_property
    def coefficient_indices(self) -> IndexArray:
        """The positions of `coefficients` among the parameters of `estimates`."""
        return self.solution.find_coefficient_indices(self.model_spec)

    @cached_property
    def standard_errors(self) -> FloatArray:
        """The standard errors of `coefficients`, NaN where those are NaN. Requires `estimates`."""
        assert self.estimates is not None
        standard_errors = self.estimates.compute_standard_errors()[self.coefficient_indices]
        return np.where(np.isnan(self.coefficients), np.nan, standard_errors)

    @property
    def family(self) -> Family:
        """The response distribution and link function of the solution."""
        return self.solution.family

    @property
    def is_generalized(self) -> bool:
        """Whether goodness of fit is measured by deviance instead of squared error."""
        return not (
            self.linearized_solution.is_least_squares
            if self.is_linearized
            else self.family.is_gaussian_identity
        )

    @property
    def response_label(self) -> str:
        """The left-hand side of the formula, as text, without the `factor` call of a category."""
        return format_node_label(unwrap_categorical_response(self.model_spec))

    def list_term_labels(self, term: Term) -> list[str]:
        """Return the labels of the coefficients of `term`, in each equation that has its columns."""
        labels = self.model_spec.labels[term.columns]
        if not self.has_equations or len(self.model_spec.parts) > 1:
            return labels
        equations = self.equation_solution.family.equations
        return [equation.prefix + label for equation in equations for label in labels]

    @cached_property
    def coefficient_labels(self) -> list[str]:
        """The label of each element of `coefficients`."""
        return self.solution.list_coefficient_labels(self.model_spec)
