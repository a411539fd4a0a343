"""Removal, before saving, of labels and values that predictions do not need, for privacy."""

from dataclasses import replace
from functools import partial

import numpy as np

from formulareg.data.columns import Batch
from formulareg.data.sources.views import SourceView
from formulareg.design.expressions import describe_condition, has_label_comparison
from formulareg.design.factors import FactorCoding
from formulareg.design.row_options import format_hidden_name
from formulareg.design.rows.group_codes import drop_unused_levels
from formulareg.design.time.lags import TIME_COLUMN, LagSpec
from formulareg.design.transforms.accumulators import Transform
from formulareg.design.transforms.levels import RelabelTransform
from formulareg.estimation.fixed_effects.projection import AbsorbedEffects
from formulareg.formula.parser import parse_expression, parse_formula
from formulareg.formula.tree import collect_names
from formulareg.messages import format_count
from formulareg.model.by_groups import NO_FIT_PREFIX
from formulareg.model.fit import Fit
from formulareg.model.grouped_fit import GroupedFit
from formulareg.type_aliases import MaskArray


def remove_labels(fit: Fit) -> Fit:
    """Return a copy of `fit` without the labels of levels that have no estimate of their own.

    These are lumped factor levels, fixed-effect singletons and `by=` groups that could not be
    fitted. Predictions are unchanged.
    """
    fits: list[Fit | None] = [fit]
    if isinstance(fit, GroupedFit):
        fits = list(fit.iter_groups(np.arange(len(fit.solution.group_ids))))
        fit = replace(fit, stored_groups=fits)
        fit = fit if fit.solution.is_fitted.all() else _drop_unfitted_groups(fit, fits)
    model_spec = fit.model_spec
    fitted_transforms = {
        key: _drop_lumped_levels(transform)
        for key, transform in model_spec.fitted_transforms.items()
    }
    absorbed_effects = [
        item.solution.absorbed_effects for item in fits if item and item.solution.absorbed_effects
    ]
    absorbed_levels = tuple(
        levels.remove_labels(
            np.any([_find_estimated_levels(item, index) for item in absorbed_effects], axis=0)
        )
        for index, levels in enumerate(model_spec.absorbed_effects)
    )
    return replace(
        fit,
        model_spec=replace(
            model_spec, fitted_transforms=fitted_transforms, absorbed_effects=absorbed_levels
        ),
    )


def remove_row_labels(fit: Fit) -> Fit:
    """Return `fit` without the text and the constants of the filters that name row labels.

    Such a `subset` is recorded as a mask is, so a refit on other data asks for it again.
    """
    if fit.training is None:
        return fit
    source = SourceView.from_source(fit.training.bound_formula.original_source)
    conditions = list(source.label_conditions)
    notes, options, model_spec = fit.data_notes, fit.options, fit.model_spec
    if options.subset is not None and has_label_comparison(options.subset, source):
        conditions.append(options.subset)
        options = replace(options, subset=format_hidden_name("subset"))
    if not conditions:
        return fit
    for condition in sorted(conditions, key=len, reverse=True):  # one may contain another
        phrase = describe_condition(condition)
        notes = tuple(note.replace(phrase, "selected by label") for note in notes)
    filter_names = collect_names(parse_expression(text).predictors for text in conditions)
    filter_names -= collect_names(parse_formula(model_spec.formula).top_level_nodes)
    constants = {
        name: value for name, value in model_spec.constants.items() if name not in filter_names
    }
    return replace(
        fit, data_notes=notes, options=options, model_spec=replace(model_spec, constants=constants)
    )


def summarize_adstocks(fit: Fit) -> Fit:
    """Return `fit` with only the history that the adstocks of later rows depend on.

    The periods that lags reach from those rows are kept too, since new data must include them.
    """
    lag_spec = fit.model_spec.lag_spec
    if fit.training is None or lag_spec is None or not lag_spec.adstocks:
        return fit
    last_periods = fit.training.design.rows.reduce(partial(_list_last_period, lag_spec))
    max_lag = max([0, *(lag for _, lag in lag_spec.shifts.values())])
    adstocks = {
        name: adstock.summarize_history(max(last_periods) - max_lag)
        for name, adstock in lag_spec.adstocks.items()
    }
    lag_spec = replace(lag_spec, adstocks=adstocks)
    return replace(fit, model_spec=replace(fit.model_spec, lag_spec=lag_spec))


def _list_last_period(lag_spec: LagSpec, batch: Batch) -> list[int]:
    return [int(lag_spec.time_frequency.count_periods(batch.columns[TIME_COLUMN]).max())]


def _find_estimated_levels(absorbed_effects: AbsorbedEffects, factor_index: int) -> MaskArray:
    """Return a mask of shape (n_levels,) of the levels of one factor that have an estimate.

    A separated level is included: its weight is zero, but its infinite effect is an estimate.
    """
    if absorbed_effects.non_singleton_level_masks:
        return absorbed_effects.non_singleton_level_masks[factor_index]
    return absorbed_effects.has_rows[factor_index][:-1]


def _drop_lumped_levels(transform: Transform) -> Transform:
    """Return `transform` without the levels that it maps to the same target as unseen levels."""
    if not isinstance(transform, RelabelTransform) or transform.unseen_level is None:
        return transform
    pairs = zip(transform.training_coding.levels, transform.target_levels, strict=True)
    kept_targets = {level: target for level, target in pairs if target != transform.unseen_level}
    return replace(
        transform,
        training_coding=FactorCoding(tuple(kept_targets)),
        target_levels=tuple(kept_targets.values()),
    )


def _drop_unfitted_groups(fit: GroupedFit, group_fits: list[Fit | None]) -> GroupedFit:
    """Return `fit` restricted to its fitted groups, with a note that only counts the others."""
    solution = fit.solution
    kept_indices = np.flatnonzero(solution.is_fitted)
    levels, group_ids = drop_unused_levels(
        [value.levels for value in fit.model_spec.by_groups],
        solution.group_ids[kept_indices],
    )
    array_fields = (
        "observation_counts",
        "is_fitted",
        "rsquared",
        "coefficients",
        "standard_errors",
        "scales",
    )
    arrays = {
        name: value[kept_indices]
        for name in array_fields
        if (value := getattr(solution, name)) is not None
    }
    redacted_count = solution.redacted_count + len(solution.group_ids) - len(kept_indices)
    notes = [note for note in solution.notes if not note.startswith(NO_FIT_PREFIX)]
    redacted_solution = replace(
        solution,
        group_ids=group_ids,
        solutions=[solution.solutions[index] for index in kept_indices.tolist()],
        redacted_count=redacted_count,
        notes=(
            *notes,
            f"{NO_FIT_PREFIX} {format_count(redacted_count, 'group')}, whose labels are not saved.",
        ),
        **arrays,
    )
    factors = fit.statistics.smearing_factors
    return replace(
        fit,
        model_spec=replace(
            fit.model_spec, by_groups=tuple(FactorCoding(tuple(values)) for values in levels)
        ),
        solution=redacted_solution,
        stored_statistics={
            "smearing_factors": None if factors is None else factors[:, kept_indices]
        },
        stored_groups=[group_fits[index] for index in kept_indices.tolist()],
    )
