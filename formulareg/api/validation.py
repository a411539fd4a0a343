"""Out-of-sample evaluation: cross-validation and train/test splits."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from formulareg.data.loading import as_source, read
from formulareg.data.sources.base import Source
from formulareg.decorators import wrap_public_call
from formulareg.design.row_options import RowOptions
from formulareg.design.time.lags import TIME_COLUMN
from formulareg.docstrings import expand_docstring
from formulareg.errors import DataError, SettingError
from formulareg.formula.parser import convert_formulaic_formula
from formulareg.messages import format_count
from formulareg.model.fit import Fit
from formulareg.resampling.cross_validation import cross_validate_models
from formulareg.resampling.refit import FitConfig
from formulareg.results.base import Result, get_fit
from formulareg.results.cv_scores import CrossValidationScores
from formulareg.solvers import get_setting_fields, get_solver_name, load_solver_class, make_solver
from formulareg.solvers.default_solver import choose_solver, resolve_solver
from formulareg.solvers.settings import Solver, check_folds, check_integer, check_number
from formulareg.type_aliases import (
    ColumnNames,
    DataLike,
    Environment,
    FoldsLike,
    FormulaLike,
    MaskArray,
    RowValues,
)

type _SolverLike = str | Solver
type _Solvers = _SolverLike | Sequence[_SolverLike]
type _ModelLike = FormulaLike | Result | tuple[FormulaLike, _SolverLike]
# The keys of a mapping become row labels, so they can have any hashable type.
type _Models = _ModelLike | Iterable[_ModelLike] | Mapping[Any, _ModelLike]


class _ValidationCandidate(NamedTuple):
    """One model to cross-validate.

    Attributes
    ----------
    name : str or None
        The model's key if the user passed a mapping, and otherwise None.
    fit_config : FitConfig
        The formula, solver and options to fit in each fold.
    fit : Fit or None
        The existing fit, if the user passed a fitted result.
    """

    name: str | None
    fit_config: FitConfig
    fit: Fit | None = None


@expand_docstring
def cross_validate(
    formulas: _Models,
    data: DataLike,
    solver: _Solvers | None = None,
    *,
    folds: FoldsLike = 10,
    seed: int = 0,
    subset: RowValues | None = None,
    weights: RowValues | None = None,
    freq_weights: RowValues | None = None,
    missing: str | None = None,
    time: RowValues | None = None,
    panel: ColumnNames | RowValues | None = None,
    by: ColumnNames | RowValues | None = None,
    scale: str | None = None,
    env: Environment | None = None,
    **settings: object,
) -> CrossValidationScores:
    """Estimate the prediction error of several models by cross-validation on the same folds.

    All preprocessing, tuning and selection is repeated within each fold. A fitted result keeps
    its own row options, such as `weights`, unless they are passed here. With `time`, each test
    fold is later than its training rows.

    Parameters
    ----------
    formulas : str, list or mapping
        One model, a list of models, or a mapping from names to models. A model is a formula, a
        fitted result, or a (formula, solver) pair.
    $data
    solver : str, Solver or list, optional
        The solver, or solvers, for each model that is only a formula. The default is that of `fit`.
    $folds_and_seed
    $row_options
    scale : "original", optional
        Compute errors on the original scale of a transformed response. This is automatic if the
        models have different left-hand sides.
    **settings
        Solver settings. Each is passed to every solver that accepts it.

    Returns
    -------
    DataFrame
        One row per model, with the held-out mean squared error `mse`, its standard error `se`,
        the training error `train_mse`, and the numbers of rows that were scored, were left out,
        or had an unseen factor level. The table also has `plot()` and `notes`.

    Examples
    --------
    >>> scores = fr.cross_validate(["Sales ~ TV", "Sales ~ TV * Radio"], "marketing")
    >>> scores["mse"].idxmin()
    'Sales ~ TV * Radio'
    """
    check_folds(folds, seed)
    models = _apply_solver_settings(_build_candidates(formulas, solver, settings), settings)
    inheritable_options = {
        "subset": subset,
        "weights": weights,
        "freq_weights": freq_weights,
        "time": time,
    }
    shared_options = {
        name: _find_shared_option(models, name) if value is None else value
        for name, value in inheritable_options.items()
    }
    override_options = {"missing": missing, "panel": panel, "by": by}
    shared_options |= {name: value for name, value in override_options.items() if value is not None}
    fit_configs = {
        name: fit_config.with_changes(
            {**shared_options, "env": {**(fit_config.env or {}), **(env or {})}}
        )
        for name, fit_config in _label_fit_configs(models).items()
    }
    table, notes = cross_validate_models(fit_configs, as_source(data), folds, seed, scale)
    for name, (_, _, fit) in zip(fit_configs, models, strict=True):
        if fit is not None and fit.search is not None:
            notes.append(
                f"{name}: {fit.search.describe_resampling('fold', fit.is_search_repeatable)}"
            )
    scores = CrossValidationScores(table, list(fit_configs))
    scores.attrs["notes"] = notes
    return scores


def _find_shared_option(models: list[_ValidationCandidate], option_name: str) -> object:
    """Return the value of a row option that all fitted `models` share, or None if none is fitted.

    Raise `SettingError` if the values differ, or if one was passed as an array.
    """
    fitted_options = [
        fit_config.options for _, fit_config, _ in models if fit_config.env is not None
    ]
    distinct_values = {getattr(options, option_name) for options in fitted_options}
    if len(distinct_values) > 1 or any(
        option_name in options.array_valued_options for options in fitted_options
    ):
        raise SettingError(
            f"The models must have the same {option_name}. Pass {option_name} to cross_validate."
        )
    return next(iter(distinct_values), None)


def _build_candidates(
    formulas: _Models,
    solver: _Solvers | None,
    settings: dict[str, object],
) -> list[_ValidationCandidate]:
    """Convert the `formulas` argument to a list, pairing each bare formula with each solver."""
    if isinstance(formulas, Mapping):
        entries = list(formulas.items())
    else:
        is_single_model = isinstance(convert_formulaic_formula(formulas), str | Result)
        entries = [
            (None, entry)
            for entry in ([formulas] if is_single_model else cast("Iterable[_ModelLike]", formulas))
        ]
    if not entries:
        raise SettingError("cross_validate requires at least one formula or fitted model.")
    if solver is not None and all(isinstance(entry, Result | tuple) for _, entry in entries):
        raise SettingError(
            "solver applies only to formulas, and each of these models has its own. Omit solver, "
            "or pass formulas."
        )

    def list_solvers(formula: FormulaLike) -> Sequence[_SolverLike]:
        if isinstance(solver, list | tuple):
            return [resolve_solver(item, formula) for item in solver]
        resolved = resolve_solver(solver, formula) or choose_solver(formula, settings)
        return [cast("_SolverLike", resolved)]

    def build_solver(solver: _SolverLike) -> Solver:
        # Pass the settings to the constructor, because some solvers have required settings.
        valid_settings = get_setting_fields(
            load_solver_class(solver) if isinstance(solver, str) else solver
        )
        return make_solver(
            solver, {name: settings[name] for name in settings if name in valid_settings}
        )

    models = []
    for name, entry in entries:
        if isinstance(entry, Result):
            fit = get_fit(entry)
            models.append(_ValidationCandidate(name, FitConfig.from_fit(fit), fit))
        elif isinstance(entry, tuple) and len(entry) == 2:
            fit_config = FitConfig(convert_formulaic_formula(entry[0]), build_solver(entry[1]))
            models.append(_ValidationCandidate(name, fit_config))
        else:
            models += [
                _ValidationCandidate(
                    name, FitConfig(convert_formulaic_formula(entry), build_solver(solver_spec))
                )
                for solver_spec in list_solvers(convert_formulaic_formula(entry))
            ]
    return models


def _apply_solver_settings(
    models: list[_ValidationCandidate], settings: dict[str, object]
) -> list[_ValidationCandidate]:
    """Return `models` with each setting applied to every solver that accepts it.

    A setting that no solver accepts is passed to all of them, which raises `SettingError`.
    """
    valid_settings = {
        name for _, fit_config, _ in models for name in get_setting_fields(fit_config.solver)
    }

    def apply_settings(fit_config: FitConfig) -> FitConfig:
        names = settings.keys() - (valid_settings - get_setting_fields(fit_config.solver).keys())
        return fit_config.with_changes({name: settings[name] for name in names})

    return [model._replace(fit_config=apply_settings(model.fit_config)) for model in models]


def _label_fit_configs(models: list[_ValidationCandidate]) -> dict[str, FitConfig]:
    """Return the fit configurations by unique label. Those of selected models repeat the search."""
    has_multiple_solvers = (
        len({_format_solver(fit_config.solver) for _, fit_config, _ in models}) > 1
    )
    name_counts = Counter(model.name for model in models)
    configs: dict[str, FitConfig] = {}
    for name, fit_config, fit in models:
        label = fit_config.formula if name is None else name
        if has_multiple_solvers and (name is None or name_counts[name] > 1):
            label = f"{_format_solver(fit_config.solver)}: {label}"
        if label in configs:
            label = f"{label} ({len(configs) + 1})"
        configs[label] = fit_config if fit is None else fit_config.with_repeated_search(fit)
    return configs


def _format_solver(solver: Solver) -> str:
    """Return the solver's name with its non-default scalar settings, as in "lasso(alpha=0.1)"."""
    values = (
        (name, getattr(solver, name), field.default)
        for name, field in get_setting_fields(solver).items()
    )
    nondefault_settings = [
        f"{name}={value!s}"
        for name, value, default in values
        if np.isscalar(value) and value != default
    ]
    return (
        f"{get_solver_name(solver)}({', '.join(nondefault_settings)})"
        if nondefault_settings
        else get_solver_name(solver)
    )


@wrap_public_call
def split(
    data: Any, test: float = 0.2, *, seed: int = 0, time: RowValues | None = None
) -> tuple[Any, Any]:
    """Split rows into a training set and a test set, preserving their order within each.

    Parameters
    ----------
    data : DataFrame, mapping or path
        The rows to split. They must be in memory; a path is read into memory.
    test : float
        The proportion of rows in the test set.
    seed : int
        The random seed for sampling the test rows.
    time : str, optional
        A numeric or date column. If it is given, the test set is the latest rows instead of a
        random sample. Rows with the same time stay in the same set.

    Returns
    -------
    train, test : DataFrame
        The training rows and the test rows.

    Examples
    --------
    >>> train, test = fr.split("marketing", test=0.25)
    >>> len(train), len(test)
    (150, 50)
    """
    check_number("test", test, 0, 1)
    check_integer("seed", seed, 0)
    if isinstance(data, Mapping):
        data = pd.DataFrame(data)
    elif isinstance(data, str) or hasattr(data, "__fspath__"):
        data = read(data)
    if not (source := as_source(data)).is_in_memory:
        raise DataError(
            "split requires the rows in memory, and this data is streamed. Use cross_validate."
        )
    if isinstance(data, Source):
        data = data.frame()
    if not 0 < (test_count := round(test * len(data))) < len(data):
        raise SettingError(
            f"test={test:g} of {format_count(len(data), 'row')} leaves the training set or the "
            "test set empty."
        )
    if time is None:
        is_test = np.random.default_rng(seed).permutation(len(data)) < test_count
    elif seed:
        raise SettingError(
            "When time is set, the latest rows are the test set, so seed has no effect. Omit seed."
        )
    else:
        is_test = _find_latest_rows(source, time, test_count)
    if isinstance(data, pd.DataFrame):
        return data[~is_test], data[is_test]
    return data.filter(~is_test), data.filter(is_test)


def _find_latest_rows(source: Source, time: RowValues, test_count: int) -> MaskArray:
    """Return a boolean mask of the latest rows, as close to `test_count` as tied times allow."""
    column = (
        RowOptions(time=time)
        .with_column_names(source)
        .add_time_and_panel_columns(source, {})
        .load_batch([TIME_COLUMN])
        .columns[TIME_COLUMN]
    )
    if column.missing_mask is not None:
        missing_rows_text = format_count(int(column.missing_mask.sum()), "row")
        raise DataError(
            f"time is missing in {missing_rows_text}, which cannot be assigned to the training or "
            "test set."
        )
    times, rows_per_time = np.unique(column.values, return_counts=True)
    if len(times) < 2:
        raise DataError("time has the same value in all rows, so they cannot be split by time.")
    later_row_counts = len(column) - rows_per_time.cumsum()[:-1]
    return np.asarray(column.values > times[np.abs(later_row_counts - test_count).argmin()])
