"""`Result`, the base class of all fitted models."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, cast

import pandas as pd

from formulareg.data.loading import as_source
from formulareg.data.sources.base import Source
from formulareg.decorators import wrap_public_members
from formulareg.errors import FormulaRegError, NotAvailableError
from formulareg.estimation.solution import CVCurve, Solution
from formulareg.formula import editing
from formulareg.formula.parser import convert_formulaic_formula
from formulareg.model.fit import Fit
from formulareg.model.row_mapping import (
    compute_fitted_and_residuals,
    map_training_rows,
    uses_sparse_prediction,
)
from formulareg.reporting.render.report import Report
from formulareg.reporting.render.tables import Cell
from formulareg.reporting.summaries import build_generic_summary
from formulareg.reporting.table_options import TableOptions, parse_star_thresholds
from formulareg.resampling.prediction_intervals import ensure_interval_residuals
from formulareg.results.diagnostics import DiagnosticsMixin
from formulareg.results.plotting import PlottingMixin
from formulareg.results.prediction import PredictionMixin
from formulareg.results.unavailable_attributes import explain_missing_attribute
from formulareg.runtime.atomic_files import write_text
from formulareg.solvers.default_solver import choose_solver, resolve_solver, select_shared_settings
from formulareg.type_aliases import DataLike, FilePath, FloatArray, FormulaLike
lazy from formulareg.reporting.comparison import tabulate_tuned_settings
lazy from formulareg.reporting.html_page import build_report_page
lazy from formulareg.resampling.refit import FitConfig, refit_model
lazy from formulareg.serialization.model_file import serialize_fit

_REPORTED_PLOT_HEADINGS = {
    "coefficients": "Coefficient plot",
    "random_effects": "Random effects",
    "random_effects_qq": "Q-Q plots of the random effects",
    "importance": "Importance plot",
    "partial": "Partial residual plots",
    "added_variable": "Added-variable plots",
    "leverage": "Residuals against leverage",
    "cooks": "Cook's distances",
    "path": "Solution path",
    "cv": "Cross-validation curve",
}
# The key is a solution class, or its qualified name if its module is imported lazily.
_RESULT_CLASSES: dict[type | str, type[Result]] = {}


@wrap_public_members
class Result(PredictionMixin, PlottingMixin, DiagnosticsMixin):
    """A fitted model. It is immutable, and is not affected by later changes to the data.

    To register a result class for a custom solution type, subclass it with the `solution` keyword:
    `class MyResult(Result, solution=MySolution)`.
    """

    _fit: Fit

    def __init_subclass__(cls, solution: type | str | None = None) -> None:
        wrap_public_members(cls)
        if solution is not None:
            _RESULT_CLASSES[solution] = cls

    def __init__(self, fit: Fit) -> None:
        self.__dict__["_fit"] = fit

    def __setattr__(self, name: str, value: object) -> None:
        raise NotAvailableError(f"A result is immutable: {name} cannot be set.")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            """Look up `name` among the attributes that the solution adds, or raise with a hint."""
            if hasattr(type(self), name):
                # A property raised AttributeError. Evaluate it again to propagate its message.
                return getattr(type(self), name).__get__(self, type(self))
            if not name.startswith("_"):
                if name in (extra_attributes := _collect_attributes(self.solution)):
                    return copy(extra_attributes[name])
                setting, _, rule = name.rpartition("_")
                if rule in ("min", "1se") and setting in self.solution.tuned:
                    self._require_cv_curve()
                if reason := explain_missing_attribute(name, self._fit, _RESULT_CLASSES.values()):
                    raise NotAvailableError(f"This {self.method} fit has no {name}. {reason}")
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        return [*{*super().__dir__(), *_collect_attributes(self.solution)}]

    def __repr__(self) -> str:
        return f"<{self.method} fit of {self.formula!r} on {self.nobs:,} rows>"

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def _get_comparison_statistics(self) -> dict[str, Cell]:
        """Return the fit statistics that `compare` shows for this model, by label."""
        tuned = tabulate_tuned_settings(self.solution.tuned)
        if self._fit.is_generalized:
            deviance = self._fit.statistics.likelihoods.deviance
            return {"Deviance": deviance, "Pseudo R-squared": self.rsquared, **tuned}
        return {"R-squared": self.rsquared, **tuned}

    def _require_cv_curve(self) -> CVCurve:
        """Return `solution.cv`, or raise `NotAvailableError` if it is None."""
        if (cv_curve := self.solution.cv) is None:
            raise NotAvailableError(
                f"This {self.method} fit has no parameter that was tuned by cross-validation."
            )
        return cv_curve

    @property
    def formula(self) -> str:
        """The model formula, as it was passed."""
        return self._fit.model_spec.formula

    @property
    def method(self) -> str:
        """The name of the solver."""
        return self._fit.method

    @property
    def settings(self) -> dict[str, object]:
        """The solver settings. One that was passed as an array of row values is only named."""
        return dict(self._fit.settings or {})

    @property
    def solution(self) -> Solution:
        """The `Solution` that the solver returned."""
        return self._fit.solution

    @property
    def predictors(self) -> dict[str, str]:
        """The columns that prediction needs, with their types: number, factor, boolean or date."""
        return self._fit.model_spec.find_input_types(self._fit.model_spec.predictors)

    @property
    def has_rows(self) -> bool:
        """Whether the training data is available, which it is not for a loaded model."""
        return self._fit.training is not None

    @property
    def data(self) -> Source:
        """The data that was passed to the fit, as a source that any `data` argument accepts."""
        return self._fit.require_training_data(
            "The data attribute"
        ).bound_formula.original_source.copy()

    @property
    def nobs(self) -> int:
        """The number of observations used, counting each row `freq_weights` times."""
        return self._fit.nobs

    @property
    def notes(self) -> list[str]:
        """Messages about the fit, such as inferred formats, dropped rows and aliased columns."""
        return [*self._fit.data_notes, *self.solution.notes]

    @cached_property
    def _fitted_and_residuals(self) -> tuple[FloatArray, pd.Index[Any]]:
        """The fitted values and residuals, of shape (2, n_rows), and the row labels."""
        task = partial(compute_fitted_and_residuals, self.solution)
        return map_training_rows(
            self._fit,
            "Computing fitted values and residuals",
            task,
            use_sparse=uses_sparse_prediction(self._fit),
        )

    @property
    def fittedvalues(self) -> pd.Series[float]:
        """The fitted values, indexed by the labels of the rows used."""
        return pd.Series(self._fitted_and_residuals[0][0], self._fitted_and_residuals[1].view())

    @property
    def resid(self) -> pd.Series[float]:
        """The unweighted residuals, observed minus fitted, indexed by row label."""
        return pd.Series(self._fitted_and_residuals[0][1], self._fitted_and_residuals[1].view())

    @property
    def ssr(self) -> float:
        """The weighted residual sum of squares."""
        return self._fit.statistics.residual_sums.ssr

    @property
    def rsquared(self) -> float:
        """R², the proportion of variance explained, or of deviance for a generalized model.

        R² is uncentered if the columns do not span a constant.
        """
        return self._fit.statistics.rsquared

    @property
    def cv(self) -> pd.DataFrame:
        """The cross-validated error and its standard error at each tuning parameter value."""
        cv_curve = self._require_cv_curve()
        index = pd.Index(cv_curve.values, name=cv_curve.setting, copy=True)
        return pd.DataFrame(
            {self._fit.loss_labels.mean_column: cv_curve.mse, "se": cv_curve.se},
            index,
        )

    def term(self, name: str) -> str:
        """Look up a model term by name.

        Parameters
        ----------
        name : str
            The label of the term, or its variables in any order. `g` also matches `C(g)`.

        Returns
        -------
        str
            The term as it is written in the formula.
        """
        model_spec = self._fit.model_spec
        return model_spec.expanded_terms.format_term(
            model_spec.require_term(name, "The argument of term()").variables
        )

    def update(
        self, formula: FormulaLike | None = None, *, data: DataLike | None = None, **options: object
    ) -> Self:
        """Refit the model with a changed formula, data or options, keeping everything else.

        Parameters
        ----------
        formula : str, optional
            The new formula, in which `.` is the same side of the current formula, as in
            ". ~ . + z".
        data : DataFrame, mapping or path, optional
            New training data. It is required for a model that was loaded from a file.
        **options
            Row options such as `weights`, solver settings, or a different `solver`, which starts
            from its own default settings. Without `solver`, an ols, glm or mixed fit changes
            to the solver that `fit` would choose when it gains a smooth, or gains or loses its
            random effects. It keeps the settings that both solvers have.

        Returns
        -------
        Result
            The new fit. This result is unchanged.
        """
        if formula is not None:
            options["formula"] = editing.update_formula(
                self._fit.model_spec.original_terms, convert_formulaic_formula(formula)
            )
        new_formula = cast("str", options.get("formula", self.formula))
        if "solver" in options:
            env = self._fit.model_spec.interpreter.env
            options["solver"] = resolve_solver(options["solver"], new_formula, env)
        elif (name := choose_update_solver(self._fit, new_formula, options)) != self.method:
            settings = select_shared_settings(FitConfig.from_fit(self._fit).solver, name)
            options = {"solver": name} | settings | options
        fit = refit_model(self._fit, options, None if data is None else as_source(data))
        return cast("Self", wrap_fit(fit))

    def summary(
        self,
        *,
        fold: bool = True,
        alpha: float = 0.05,
        exponentiate: bool = False,
        digits: int | None = None,
        stars: bool | Sequence[float] = False,
    ) -> Report:
        """Summarize the fitted model: its fit statistics, estimates and any tests.

        Parameters
        ----------
        fold : bool
            Whether to abbreviate long tables: a term with very many coefficients takes one line,
            the basis coefficients of smooth terms are omitted, and many groups become quartiles.
        $confidence_alpha
        exponentiate : bool
            Whether to exponentiate the coefficients and their confidence intervals, which gives
            odds ratios or rate ratios. The model needs a logit, log or cloglog link, or a response
            that is a natural logarithm.
        digits : int, optional
            The number of decimal places, except in p-values. The default shows at least four
            significant digits.
        stars : bool or list of float
            Whether to add significance stars for p-values below 0.1, 0.05 and 0.01, or a list of
            other thresholds.

        Returns
        -------
        Report
            The fit statistics, estimates and notes.
        """
        options = TableOptions(exponentiate, digits, parse_star_thresholds(stars), fold, alpha)
        return options.apply_digits(self._build_summary(options))

    def _build_summary(self, options: TableOptions) -> Report:
        """Return the report of `summary`, which then applies `options.digits` to it."""
        options.check_no_coefficients(self._fit)
        return build_generic_summary(self._fit, [])

    def save(self, path: FilePath) -> None:
        """Save the model as a JSON file that `formulareg.load` can read.

        Parameters
        ----------
        path : str or Path
            The output file. An existing file is replaced atomically.
        """
        # Prediction intervals may need held-out residuals, which require the training data.
        # A model that cannot be cross-validated is saved without them.
        with suppress(FormulaRegError):
            ensure_interval_residuals(self._fit, "prediction")
        write_text(path, serialize_fit(self._fit))

    def _build_diagnostic_reports(self) -> list[Report]:
        """Return the diagnostic sections of `report`."""
        try:
            return [self.diagnose()]
        except NotAvailableError:  # there is no training data, or no residuals to check
            return []

    def _list_report_builders(self) -> list[Callable[[], Report]]:
        """Return a function for each additional section of `report`."""
        return []

    def report(self, path: FilePath, *, exponentiate: bool = False) -> None:
        """Write a self-contained HTML report of the fitted model.

        It opens with a few sentences on the fit and a contents list. It has the summary and plots,
        and where they apply, average marginal effects, variable importance and diagnostics.

        Parameters
        ----------
        path : str or Path
            The output file, such as "report.html".
        exponentiate : bool
            Whether to show exponentiated coefficients, such as odds ratios, as in `summary`.
        """
        # The overview of a by= fit is its coefficient plot, which has a section of its own.
        overview_kind = "fit" if self._fit.model_spec.by_groups else None
        plots = {"Overview plots": partial(self.plot, overview_kind)} | {
            heading: partial(self.plot, kind, exponentiate=exponentiate and kind == "coefficients")
            for kind, heading in _REPORTED_PLOT_HEADINGS.items()
            if kind in self.charts()
        }
        # A subclass may override `summary` without this option.
        summary = self.summary(exponentiate=True) if exponentiate else self.summary()
        report_builders = self._list_report_builders()
        page = build_report_page(
            self._fit, summary, report_builders, self._build_diagnostic_reports(), plots
        )
        write_text(path, page)


def choose_update_solver(fit: Fit, formula: str, setting_names: Collection[str]) -> str:
    """Return the name of the solver that refits `fit` with `formula` and `setting_names`.

    The solver of `fit` is kept unless it is the default for its own formula. gam is always kept,
    since it accepts every formula that the others do.
    """
    settings, env = fit.settings or {}, fit.model_spec.interpreter.env
    has_family = settings.get("family") not in (None, "gaussian") or settings.get("link")
    family_names = ["family"] if has_family or fit.method == "glm" else []
    if fit.method == "gam" or fit.method != choose_solver(
        fit.model_spec.formula, family_names, env
    ):
        return fit.method
    return choose_solver(formula, [*family_names, *setting_names], env)


def wrap_fit(fit: Fit) -> Result:
    """Wrap `fit` in the result class registered for its solution type, or for the nearest base."""
    keys = (
        key
        for solution_class in type(fit.solution).__mro__
        for key in (solution_class, f"{solution_class.__module__}.{solution_class.__name__}")
    )
    return next(filter(None, map(_RESULT_CLASSES.get, keys)), Result)(fit)


def get_fit(result: Result) -> Fit:
    """Return the `Fit` that `result` wraps."""
    return result._fit


def compute_comparison_statistics(result: Result) -> dict[str, Cell]:
    """Return the fit statistics that `compare` shows for `result`, by label."""
    return result._get_comparison_statistics()


def _collect_attributes(solution: Solution) -> dict[str, object]:
    """Return the attributes that `solution` adds to its result, by name."""
    attributes = solution.tuned | solution.attributes
    if solution.cv is not None and solution.cv.setting in solution.tuned:
        return solution.cv.find_rule_values() | attributes
    return attributes
