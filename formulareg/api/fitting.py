"""Fitting a formula with any solver, building its design matrix, and loading a saved model."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from formulareg.data.loading import as_source
from formulareg.decorators import wrap_public_call
from formulareg.design.bound_formula import BoundFormula
from formulareg.design.row_options import RowOptions
from formulareg.docstrings import expand_docstring
from formulareg.estimation.limits import check_memory_limit
from formulareg.estimation.problem import Problem
from formulareg.resampling.refit import FitConfig
from formulareg.results.base import Result, wrap_fit
from formulareg.solvers import make_solver
from formulareg.solvers.default_solver import choose_solver, resolve_solver
from formulareg.solvers.settings import Solver
from formulareg.type_aliases import (
    ColumnNames,
    DataLike,
    Environment,
    FilePath,
    FormulaLike,
    RowValues,
)
lazy from formulareg.serialization.model_file import load_fit


@expand_docstring
def fit(
    formula: FormulaLike,
    data: DataLike,
    solver: str | Solver | None = None,
    *,
    subset: RowValues | None = None,
    weights: RowValues | None = None,
    freq_weights: RowValues | None = None,
    missing: str = "drop",
    time: RowValues | None = None,
    panel: ColumnNames | RowValues | None = None,
    by: ColumnNames | RowValues | None = None,
    env: Environment | None = None,
    **settings: object,
) -> Result:
    """Fit a model formula to data with any solver.

    Parameters
    ----------
    $formula
    $data
    solver : str or Solver, optional
        The estimation method: ols, glm, gam, mixed, ridge, lasso, stagewise, pcr, pls, stepwise,
        best_subset, lwlr, lattice, lad, huber, minimax, gd, grid, or a custom solver. The default
        is gam for a formula with a smooth, mixed for one with a random-effects term, and otherwise
        ols, or glm with `family`. With a random-effects term, glm gives the mixed fit.
    $row_options
    **settings
        The settings of the solver, such as `quantile` for lad.

    Returns
    -------
    Result
        The fitted model, as the subclass of `Result` that corresponds to the solver.

    Examples
    --------
    >>> fr.fit("Sales ~ TV + Radio", "marketing", "lad", quantile=0.9)
    <lad fit of 'Sales ~ TV + Radio' on 200 rows>
    """
    options = RowOptions(subset, weights, missing, freq_weights, time, panel, by)
    if solver is None:
        solver = choose_solver(formula, settings, env)
    elif (resolved := resolve_solver(solver, formula, env)) is not solver:
        # `glm` passes None for its covariance settings, which mixed lacks, and for no family.
        settings = {name: value for name, value in settings.items() if value is not None}
        if settings.get("bias_correction") in ("auto", False):
            del settings["bias_correction"]
        if settings.get("firth") is False:
            del settings["firth"]
        solver, settings = resolved, {"family": None} | settings
    fit_config = FitConfig(formula, make_solver(solver, settings), options, env)
    return wrap_fit(fit_config.fit(as_source(data)))


@wrap_public_call
def design_matrices(
    formula: FormulaLike,
    data: DataLike,
    *,
    subset: RowValues | None = None,
    weights: RowValues | None = None,
    freq_weights: RowValues | None = None,
    missing: str = "drop",
    time: RowValues | None = None,
    panel: ColumnNames | RowValues | None = None,
    env: Environment | None = None,
) -> tuple[pd.Series[float] | None, pd.DataFrame]:
    """Build the response vector and the design matrix for the rows that a fit would use.

    Parameters
    ----------
    formula : str or formulaic.Formula
        The model formula. The response can be omitted, as in "~ x * z".
    $data
    $sample_options
    $time_and_panel
    $env

    Returns
    -------
    y : Series or None
        The response, or None if the formula has none.
    X : DataFrame
        The design matrix, including the intercept column if the model has one.

    Examples
    --------
    >>> y, X = fr.design_matrices("Sales ~ TV * Radio", "marketing")
    >>> list(X)
    ['Intercept', 'TV', 'Radio', 'TV:Radio']
    """
    options = RowOptions(subset, weights, missing, freq_weights, time, panel)
    _, design = BoundFormula.from_formula(formula, as_source(data), options, env=env).fit_design()
    model_spec, problem = design.model_spec, Problem(design, "design_matrices")
    check_memory_limit(problem)
    labeled_blocks = design.reduce(
        lambda block, batch: [(block, batch.get_row_labels())], min_block_rows=None
    )
    index = (
        labeled_blocks[0][1].append([labels for _, labels in labeled_blocks[1:]])
        if labeled_blocks[1:]
        else labeled_blocks[0][1]
    )
    intercept_count = int(model_spec.intercept)
    values = np.ones((intercept_count + model_spec.column_count, len(index)))
    np.concatenate(
        [block.values[:-1] for block, _ in labeled_blocks], axis=1, out=values[intercept_count:]
    )
    x = pd.DataFrame(values.T, index, model_spec.coefficient_index, copy=False)
    if (response := model_spec.response) is None:
        return None, x
    y = np.concatenate([block.response for block, _ in labeled_blocks])
    return pd.Series(y, index, name=getattr(response, "name", response.text), copy=False), x


@wrap_public_call
def load(path: FilePath, env: Mapping[str, Callable[..., object]] | None = None) -> Result:
    """Load a model that was saved by this or any earlier release.

    Parameters
    ----------
    path : str or Path
        A file that `Result.save` wrote.
    env : dict, optional
        The functions that the formula took from `env`. They are not stored in the file.

    Returns
    -------
    Result
        The fitted model. Members that need the training data are not available.

    Examples
    --------
    >>> fr.ols("Sales ~ TV", "marketing").save("model.json")
    >>> fr.load("model.json").nobs
    200
    """
    return wrap_fit(load_fit(path, env or {}))
