"""Refitting a model with a different formula, different settings or different rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from formulareg.data.sources.base import Source
from formulareg.design.bound_formula import BoundFormula
from formulareg.design.row_options import RowOptions
from formulareg.design.rows.row_filter import UsedRows
from formulareg.errors import DataError, FormulaError, NotAvailableError, SettingError
from formulareg.formula.parser import convert_formulaic_formula, parse_formula
from formulareg.model.fit import Fit, TrainingContext
from formulareg.model.pipeline import bind_formula, fit_model
from formulareg.runtime.merging import merge_all
from formulareg.solvers import get_setting_fields, make_solver
from formulareg.solvers.selection.search_record import SelectionRecord
from formulareg.solvers.settings import Solver, get_tuning_defaults
from formulareg.type_aliases import Environment, FormulaLike, RowValues

# New values by the name of a `FitConfig` field, a row option or a solver setting.
type ConfigChanges = Mapping[str, Any]


@dataclass(frozen=True)
class FitConfig:
    """A model specification without data: the formula, the solver and the row options.

    Attributes
    ----------
    env : mapping or None
        The namespace for names in the formula that are not columns.
    search : SelectionRecord or None
        The model selection that chose the formula's terms, if any.
    """

    formula: FormulaLike
    solver: Solver
    options: RowOptions = field(default_factory=RowOptions)
    env: Environment | None = None
    search: SelectionRecord | None = None

    @classmethod
    def from_fit(cls, fit: Fit) -> FitConfig:
        """Recover the configuration of `fit`.

        Raises `NotAvailableError` if `fit` was loaded from a file without the solver's settings.
        """
        if (training := fit.training) is not None:
            return cls(
                fit.model_spec.formula,
                training.solver,
                fit.options,
                training.bound_formula.env,
                fit.search,
            )
        if fit.settings is None:
            raise NotAvailableError(
                "This saved model does not contain its settings. Fit it again from the formula "
                "and data."
            )
        solver = make_solver(fit.method, fit.settings)
        return cls(
            fit.model_spec.formula, solver, fit.options, fit.model_spec.interpreter.env, fit.search
        )

    def with_changes(self, changes: ConfigChanges) -> FitConfig:
        """Return a copy with `changes`, whose keys name fields, row options or solver settings."""
        settings = dict(changes)
        field_changes = {
            name: settings.pop(name)
            for name in ("formula", "solver", "env", "search")
            if name in changes
        }
        option_changes = {
            name: settings.pop(name) for name in vars(self.options) if name in changes
        }
        solver = field_changes.get("solver", self.solver)
        if str(settings.get("family", "tweedie")).lower() != "tweedie" and getattr(
            solver, "power", None
        ):
            settings.setdefault("power", None)  # only the previous family had it
        field_changes["solver"] = make_solver(solver, settings)
        return replace(self, options=replace(self.options, **option_changes), **field_changes)

    def with_repeated_search(self, fit: Fit) -> FitConfig:
        """Return a configuration that repeats the model selection behind `fit`, for resampling.

        Return `self` if there was no selection, or it cannot be repeated.
        """
        if self.search is None or not fit.is_search_repeatable:
            return self
        formula, solver = self.search.build_repeated_search(
            fit.model_spec.original_terms, self.solver
        )
        return replace(self, formula=formula, solver=solver, search=None)

    def with_tuned_settings(self, tuned_values: Mapping[str, object]) -> FitConfig:
        """Return a configuration whose tuned solver settings are fixed at `tuned_values`."""
        fixed_settings = {
            name: value
            for name, value in tuned_values.items()
            if name in get_setting_fields(self.solver)
        }
        return (
            self.with_changes(get_tuning_defaults(self.solver) | fixed_settings)
            if fixed_settings
            else self
        )

    def prepare_fit(self, source: Source, **keys: RowValues | None) -> PreparedFit:
        """Bind the formula to the columns of `source`. `keys` names additional columns to read."""
        bound_formula = bind_formula(
            self.formula, source, self.solver, self.options, keys, self.env
        )
        return PreparedFit(bound_formula, self.solver, self.search)

    def fit(self, source: Source) -> Fit:
        """Bind the formula to `source` and fit the model."""
        return self.prepare_fit(source).fit()


@dataclass(frozen=True)
class PreparedFit:
    """A `FitConfig` bound to the columns of a source, which can be fitted to any of its rows."""

    bound_formula: BoundFormula
    solver: Solver
    search: SelectionRecord | None = None

    def fit(self, rows: Source | None = None, strict: bool = True) -> Fit:
        """Fit the encoding state and the model to `rows`, by default the whole bound source.

        Pass `strict=False` for a fold, which may have too few levels or too few rows per level.
        """
        bound_formula = self.bound_formula if rows is None else self.bound_formula.with_source(rows)
        return fit_model(
            TrainingContext(*bound_formula.fit_design(strict), self.solver, self.search), strict
        )


def prepare_on_common_rows(
    fit_configs: Sequence[FitConfig], source: Source, **keys: RowValues | None
) -> tuple[list[PreparedFit], UsedRows]:
    """Bind each configuration to `source`, and find the rows that are usable by all of them.

    `fit_configs` must have the same subset and weights. `keys` is as in `FitConfig.prepare_fit`.
    Returns the prepared fits, in order, and their common rows.
    """
    prepared_fits: list[PreparedFit] = []
    for fit_config in fit_configs:
        # Each binding adds its derived columns to the source. The first also applies the subset.
        prepared_fit = (
            fit_config.with_changes({"subset": None}) if prepared_fits else fit_config
        ).prepare_fit(source, **keys)
        if prepared_fit.bound_formula.dot_columns:
            prepared_fit = replace(
                prepared_fit, bound_formula=prepared_fit.bound_formula.fit_design()[0]
            )
        prepared_fits.append(prepared_fit)
        source = prepared_fit.bound_formula.source
    row_filter = merge_all(prepared.bound_formula.build_row_filter() for prepared in prepared_fits)
    return prepared_fits, UsedRows(source, row_filter)


def refit_model(fit: Fit, changes: ConfigChanges, source: Source | None = None) -> Fit:
    """Refit `fit` with `changes` on `source`, by default its own training data.

    `changes` is as in `FitConfig.with_changes`. Raises `SettingError` if `source` is given and a
    row option is an array of per-row values.
    """
    fit_config = FitConfig.from_fit(fit).with_changes(changes)
    if source is None:
        training = fit.require_training_data("Without new data, refitting")
        original_source = training.bound_formula.original_source
        if fit_config.search is None:
            return fit_config.fit(original_source.copy())
        return _fit_on_search_rows(fit_config, fit_config.search, original_source)
    for name in fit_config.options.array_valued_options:
        raise SettingError(
            f"{name} was given as an array, which does not apply to other data. Pass {name} again."
        )
    return fit_config.fit(source)


def get_uncorrected_fit(fit: Fit) -> Fit:
    """Return the maximum likelihood fit behind the bias-corrected `fit`, fitting it on first use."""
    if fit.statistics.uncorrected_fit is None:
        training = fit.require_training_data("An average marginal effect")
        solver = make_solver(training.solver, {"bias_correction": False})
        fit.statistics.uncorrected_fit = fit_model(replace(training, solver=solver))
    return fit.statistics.uncorrected_fit


def get_unpenalized_options(fit: Fit) -> dict[str, object]:
    """Return the options that fit the family of `fit` by least squares or maximum likelihood."""
    if (family := fit.family).is_gaussian_identity:
        return {"solver": "ols"}
    return {"solver": "glm", **family.options}


def refit_on_common_rows(fits: Sequence[Fit]) -> Sequence[Fit]:
    """Refit `fits` on the rows that all of them use, or return them if they use the same rows.

    Raises `DataError` if they were fitted to different data or different subsets.
    """
    original_sources = [
        fit.require_training_data("Comparing fits").bound_formula.original_source for fit in fits
    ]
    original_source = max(reversed(original_sources), key=lambda source: len(source.names))
    fit_configs = list(map(FitConfig.from_fit, fits))
    if len({fit_config.options.subset for fit_config in fit_configs}) > 1:
        raise DataError("The models were fitted to different subsets.")
    try:
        prepared_fits, rows = prepare_on_common_rows(fit_configs[::-1], original_source.copy())
    except FormulaError as error:
        raise DataError("The models were fitted to different data.") from error
    if all(fit.nobs == rows.nobs for fit in fits):
        return fits
    for prepared_fit, fit in zip(prepared_fits[::-1], fits, strict=True):
        if (
            not fit.model_spec.absorbed_effects
            and UsedRows(rows.source, prepared_fit.bound_formula.build_row_filter()).nobs
            != fit.nobs
        ):
            raise DataError("The models were fitted to different data.")
    return [prepared_fit.fit(rows.as_source(None)) for prepared_fit in prepared_fits[::-1]]


def _fit_on_search_rows(
    fit_config: FitConfig, search: SelectionRecord, original_source: Source
) -> Fit:
    """Fit `fit_config` to the rows that are complete for every term that `search` considered."""
    formula = parse_formula(convert_formulaic_formula(fit_config.formula))
    rhs = " + ".join([formula.predictors.text, *search.selected, *search.rejected])
    candidate_config = fit_config.with_changes(
        {"formula": formula.format_with_sides(formula.response_text, rhs)}
    )
    (candidate_fit, prepared_fit), rows = prepare_on_common_rows(
        [candidate_config, fit_config], original_source.copy()
    )
    fit = prepared_fit.fit(rows.as_source(None))
    assert fit.training is not None
    options = candidate_fit.bound_formula.options
    bound_formula = replace(
        fit.training.bound_formula,
        original_source=candidate_fit.bound_formula.original_source,
        options=options,
    )
    notes = tuple(dict.fromkeys([*rows.build_notes(), *fit.data_notes]))
    return replace(
        fit,
        training=replace(fit.training, bound_formula=bound_formula),
        options=options,
        data_notes=notes,
    )
