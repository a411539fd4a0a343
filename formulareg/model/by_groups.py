"""Separate fits for the groups of `by=`, which share one `ModelSpec`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from formulareg.data.columns import Batch, Column, Level, concatenate_batches
from formulareg.data.sources.base import Source
from formulareg.data.sources.views import BatchSource, DerivedColumn, SourceView
from formulareg.design.column_blocks import split_indices_by_code
from formulareg.design.design import Design
from formulareg.design.rows.row_filter import UsedRows
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.errors import ConvergenceError, DataError, FormulaRegError, SettingError
from formulareg.estimation.by_groups import BatchedFits, ByGroupSolution, LazyGroupSolutions
from formulareg.estimation.covariance.sandwich import get_estimator
from formulareg.estimation.glm.by_groups import BatchedGLMFits
from formulareg.estimation.problem import Problem
from formulareg.families.continuous import Gaussian
from formulareg.families.multi_equation import MultiEquationFamily
from formulareg.messages import format_count, format_list
from formulareg.model.back_transform import format_node_label
from formulareg.model.fit import Fit, TrainingContext
from formulareg.runtime.progress import track_progress
from formulareg.solvers.glm import GLM
from formulareg.solvers.ols import OLS
from formulareg.type_aliases import FloatArray, IndexArray

MAX_GROUPS = 1_000_000
_MAX_GATHERED_ELEMENTS = 20_000_000  # rows times columns of streamed data held in memory at once
_MAX_NOTES = 5
NO_FIT_PREFIX = "No fit for"  # starts each note that names groups without a fit

FitFunction = Callable[[TrainingContext], Fit]


def decode_group_keys(model_spec: ModelSpec, group_ids: IndexArray) -> list[list[Level]]:
    """Return, for each `by=` variable, the list of its levels in the groups `group_ids`."""
    codes = np.unravel_index(group_ids, [len(coding.levels) for coding in model_spec.by_groups])
    return [
        [coding.levels[code] for code in variable_codes.tolist()]
        for coding, variable_codes in zip(model_spec.by_groups, codes, strict=True)
    ]


def format_group_label(model_spec: ModelSpec, group_id: int) -> str:
    """Return a label for the group `group_id`, such as "region = north, year = 2020"."""
    pairs = zip(
        model_spec.expanded_terms.by,
        decode_group_keys(model_spec, np.array([group_id])),
        strict=True,
    )
    return ", ".join(
        f"{format_node_label(node).strip('()')} = {levels[0]}" for node, levels in pairs
    )


def fit_by_group(training: TrainingContext, fit_group: FitFunction) -> ByGroupSolution:
    """Fit the model to each `by=` group.

    OLS fits and GLMs with classical errors are solved in one batch where that is numerically safe.
    `fit_group` fits the other groups one at a time. A group whose fit fails gets NaN estimates and a
    note. If all fail, an error of the same type as the largest group's is raised.
    """
    design = training.design
    group_ids, group_sizes = _count_group_observations(design)
    accumulator = _GroupFitAccumulator(group_sizes, _fit_batch(training, group_ids, group_sizes))
    failures: dict[int, FormulaRegError] = {}
    for group_index, group_training in iter_group_training_data(
        training, group_ids, group_sizes, np.flatnonzero(~accumulator.is_fitted)
    ):
        try:
            accumulator.add_fit(group_index, _validate_group_fit(fit_group(group_training)))
        except (DataError, SettingError, ConvergenceError) as error:
            failures[group_index] = error
    if len(failures) == len(group_ids):
        largest_group_error = failures[int(group_sizes.argmax())]
        raise type(largest_group_error)(f"No group can be fitted. {largest_group_error}")
    note_templates = {
        group_index: f"{NO_FIT_PREFIX} {{}}. {error}" for group_index, error in failures.items()
    }
    note_templates |= dict.fromkeys(
        accumulator.aliased_group_indices, "Some coefficients are aliased for {}."
    )
    return ByGroupSolution(
        group_ids=group_ids,
        observation_counts=accumulator.group_sizes,
        solutions=accumulator.group_solutions,
        is_fitted=accumulator.is_fitted,
        rsquared=accumulator.arrays["rsquared"],
        **{
            name: accumulator.arrays.get(name)
            for name in ("coefficients", "standard_errors", "scales")
        },  # type: ignore[arg-type]
        family=accumulator.family,
        notes=tuple(_iter_group_notes(design.model_spec, group_ids, note_templates)),
    )


def _fit_batch(
    training: TrainingContext, group_ids: IndexArray, group_sizes: IndexArray
) -> BatchedFits | None:
    """Fit all groups together, or return None if the model needs a separate fit for each."""
    design, solver = training.design, training.solver
    problem = Problem(design, "ols")
    if (
        not isinstance(solver, OLS | GLM)
        or design.model_spec.has_instruments
        or get_estimator(solver.resolved_cov_type).is_robust
        or not BatchedFits.is_applicable(problem, len(group_ids))
    ):
        return None
    if isinstance(solver, OLS):
        return BatchedFits.from_problem(problem, group_ids, group_sizes)
    family = solver.resolve_family()
    # Whether weights are trials or survey weights is decided in each group.
    has_ambiguous_weights = family.has_trials and design.rows.weights is not None
    if solver.firth or solver.bias_correction is True or has_ambiguous_weights:
        return None
    if isinstance(family, MultiEquationFamily | Gaussian) or not family.is_unconstrained:
        return None
    return BatchedGLMFits(problem, family, group_ids, group_sizes)


def _validate_group_fit(fit: Fit) -> Fit:
    """Return `fit`, or raise `DataError` if it has too few rows to estimate all coefficients."""
    has_aliased_slopes = fit.has_coefficients and np.isnan(fit.linear_solution.slopes).any()
    if (
        has_aliased_slopes
        and np.isfinite(fit.linear_solution.slopes).sum() + fit.model_spec.intercept >= fit.nobs
    ):
        raise DataError("There are fewer rows than coefficients.")
    return fit


def _iter_group_notes(
    model_spec: ModelSpec, group_ids: IndexArray, note_templates: dict[int, str]
) -> Iterator[str]:
    """Yield one note for each distinct template, with its group labels substituted for "{}".

    `note_templates` is keyed by group index. Templates after the first `_MAX_NOTES` are merged into
    one generic note.
    """
    listed_templates = list(dict.fromkeys(note_templates.values()))[:_MAX_NOTES]
    labels_by_template: dict[str, list[str]] = {}
    for group_index, template in note_templates.items():
        effective_template = (
            template
            if template in listed_templates
            else NO_FIT_PREFIX + " {}, or some coefficients are aliased."
        )
        labels_by_template.setdefault(effective_template, []).append(
            format_group_label(model_spec, group_ids[group_index])
        )
    for template, group_labels in labels_by_template.items():
        yield template.replace("{}", format_list(group_labels, limit=20), 1)


class _GroupFitAccumulator:
    """Per-group solutions and statistics, initialized from `batched_fits` if there are any."""

    def __init__(self, group_sizes: IndexArray, batched_fits: BatchedFits | None) -> None:
        self.group_sizes, group_count = group_sizes.copy(), len(group_sizes)
        self.group_solutions = LazyGroupSolutions(group_count, batched_fits)
        self.is_fitted = (
            np.zeros(group_count, bool) if batched_fits is None else batched_fits.is_safe.copy()
        )
        self.group_solutions.cached_solutions = dict.fromkeys(
            np.flatnonzero(~self.is_fitted).tolist()
        )
        self.aliased_group_indices: list[int] = []
        self.family = (batched_fits or BatchedFits).family
        self.arrays: dict[str, FloatArray] = {}
        if batched_fits is not None:
            for name in ("rsquared", "coefficients", "standard_errors", "scales"):
                batched_values = getattr(batched_fits, name)
                self.arrays[name] = np.where(self.is_fitted, batched_values.T, np.nan).T

    def add_fit(self, group_index: int, fit: Fit) -> None:
        self.group_solutions.cached_solutions[group_index] = fit.solution
        self.is_fitted[group_index] = True
        self.family = fit.solution.family
        self.group_sizes[group_index] = fit.nobs  # excludes fixed-effect singletons
        statistics: dict[str, ArrayLike] = {"rsquared": fit.statistics.rsquared}
        if fit.has_parameters:
            statistics["coefficients"] = fit.coefficients
            if np.isnan(fit.coefficients).any():
                self.aliased_group_indices.append(group_index)
        # Any other covariance may be costly, so it is computed on demand.
        if fit.has_cov_type or fit.has_equations:
            statistics["standard_errors"] = fit.standard_errors
        if fit.solution.scale is not None:
            statistics["scales"] = fit.solution.scale
        for name, value in statistics.items():
            if name not in self.arrays:
                self.arrays[name] = np.full((len(self.is_fitted), *np.shape(value)), np.nan)
            self.arrays[name][group_index] = value


def _count_group_observations(design: Design) -> tuple[IndexArray, IndexArray]:
    """Return the sorted ids of the non-empty groups, and the number of observations in each."""
    # Group ids enumerate all combinations of levels, and must fit in int64.
    if np.prod([len(coding.levels) for coding in design.model_spec.by_groups], dtype=float) > 2**62:
        raise DataError(
            "The variables in by have too many combinations of levels. Use fewer variables."
        )
    batch_counts = np.hstack(
        design.rows.reduce(partial(_count_batch_observations, design.model_spec))
    )
    group_ids, group_sizes = _sum_counts_by_group(*batch_counts)
    if len(group_ids) > MAX_GROUPS:
        raise DataError(
            f"by defines {format_count(len(group_ids), 'group')}; the limit is {MAX_GROUPS:,}."
        )
    return group_ids, group_sizes


def _count_batch_observations(model_spec: ModelSpec, batch: Batch) -> list[IndexArray]:
    with np.errstate(all="ignore"):
        group_ids = model_spec.compute_group_ids(batch)
    if group_ids.min() < 0:
        raise DataError("A value of by is not finite.")
    return [_sum_counts_by_group(group_ids, batch.frequencies)]


def _sum_counts_by_group(group_ids: IndexArray, counts: IndexArray | None) -> IndexArray:
    """Return the distinct `group_ids` and their total `counts`, of shape (2, n_groups)."""
    if group_ids.max() < 4 * len(group_ids):  # dense ids can be counted without sorting
        unique_ids = np.arange(group_ids.max() + 1)
    else:
        unique_ids, group_ids = np.unique(group_ids, return_inverse=True)
    totals = np.array([unique_ids, np.bincount(group_ids, counts)], np.int64)
    return totals[:, totals[1] > 0]


def iter_group_training_data(
    training: TrainingContext,
    group_ids: IndexArray,
    group_sizes: IndexArray,
    group_indices: IndexArray,
) -> Iterator[tuple[int, TrainingContext]]:
    """Yield `(group_index, group_training)` for each of the increasing `group_indices`.

    `group_ids` and `group_sizes` have shape (n_groups,). Streamed rows are gathered into memory,
    many groups per pass. Groups too large for that are yielded first, and remain streamed.
    """
    design = training.design
    rows, model_spec = design.rows, design.model_spec
    max_rows = np.inf if rows.source.is_in_memory else _MAX_GATHERED_ELEMENTS // len(rows.columns)
    is_large = group_sizes[group_indices] > max_rows
    small_indices = group_indices[~is_large]
    with track_progress("Fitting groups", len(group_indices)) as advance:
        for group_index in group_indices[is_large].tolist():
            yield group_index, _build_group_training_data(training, group_ids[group_index], None)
            advance(1)
        if not len(small_indices):
            return
        for chunk in split_indices_by_code(group_sizes[small_indices].cumsum() // max_rows):
            chunk_indices = small_indices[chunk]
            batches = rows.reduce(partial(_select_group_rows, model_spec, group_ids[chunk_indices]))
            batch = batches[0] if len(batches) == 1 else concatenate_batches(batches)
            for group_index, row_indices in zip(
                chunk_indices.tolist(),
                split_indices_by_code(model_spec.compute_group_ids(batch)),
                strict=True,
            ):
                yield (
                    group_index,
                    _build_group_training_data(
                        training, group_ids[group_index], BatchSource(batch.take_rows(row_indices))
                    ),
                )
                advance(1)


def _select_group_rows(model_spec: ModelSpec, group_ids: IndexArray, batch: Batch) -> list[Batch]:
    return [
        batch.take_rows(np.flatnonzero(np.isin(model_spec.compute_group_ids(batch), group_ids)))
    ]


def _build_group_training_data(
    training: TrainingContext, group_id: int, gathered_source: Source | None
) -> TrainingContext:
    """Restrict `training` to one group, reading its rows from `gathered_source` if not None."""
    bound_formula, design = training.bound_formula, training.design
    model_spec = design.model_spec
    membership_filter = DerivedColumn(
        "",
        tuple(model_spec.list_node_columns(*model_spec.expanded_terms.by)),
        partial(_compute_group_mask, model_spec, group_id),
    )
    source = SourceView.from_source(bound_formula.source).filter_rows(
        membership_filter, f"where {format_group_label(model_spec, group_id)}"
    )
    rows = UsedRows(gathered_source or source, design.rows.row_filter)
    options = replace(bound_formula.options, subset=None, by=None)
    group_formula = replace(bound_formula, original_source=source, source=source, options=options)
    keys = bound_formula.fit_group_keys(rows)
    return TrainingContext(
        group_formula,
        Design(model_spec.ungrouped_spec, rows, keys, time=design.time),
        training.solver,
    )


def _compute_group_mask(model_spec: ModelSpec, group_id: int, batch: Batch) -> Column:
    with np.errstate(all="ignore"):
        return Column("boolean", model_spec.compute_group_ids(batch) == group_id)
