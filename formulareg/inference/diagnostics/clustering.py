"""Detection of repeated measures: columns of the data within whose levels the residuals correlate."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np
import pandas as pd

from formulareg.data.columns import Batch, Column, concatenate_batches
from formulareg.design.blocks import Block
from formulareg.errors import DataError
from formulareg.inference.diagnostics.checks import Check, run_group_means_test
from formulareg.inference.diagnostics.equation_residuals import compute_equation_residuals
from formulareg.inference.diagnostics.residual_sample import ResidualSample
from formulareg.messages import format_list
from formulareg.model.fit import Fit
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray, IndexArray

# With fewer effective clusters, ordinary clustered standard errors tend to be too small.
MIN_RELIABLE_CLUSTERS = 40
_MAX_OBSERVATIONS = 50_000
_MAX_OTHER_COLUMNS = 50
_MIN_LEVELS = 5
# Text with this many levels is taken as an identifier, however its rows are arranged.
_MIN_IDENTIFIER_LEVELS = 20


@dataclass(frozen=True)
class Grouping:
    """A column that may identify the units of repeated measures.

    Attributes
    ----------
    effective_level_count : float
        See `count_effective_clusters`.
    intraclass_correlation : float
        The one-way ANOVA estimate of the correlation of two residuals at one level.
    pvalue : float
        Its p-value, Bonferroni-adjusted for the number of groupings.
    is_in_model : bool
        Whether the formula uses the column as a factor or as fixed effects.
    is_contiguous : bool
        Whether the rows of each level are consecutive.
    is_within_clusters : bool
        Whether the fit has clustered errors, and each level is within one cluster.
    """

    name: str
    level_count: int
    effective_level_count: float
    intraclass_correlation: float
    pvalue: float
    is_in_model: bool
    is_contiguous: bool
    is_within_clusters: bool


def count_effective_clusters(sizes: Array) -> float:
    """Return sum(`sizes`) ** 2 / sum(`sizes` ** 2), which is the cluster count for equal sizes."""
    return float(1 / np.sum((sizes / sizes.sum()) ** 2))


def has_clustered_errors(fit: Fit) -> bool:
    """Return whether the standard errors of `fit` are cluster-robust."""
    return fit.robust_cov_type in ("cluster", "CR2")


def check_cluster_count(fit: Fit) -> Check:
    """Check that a fit with one-way clusters has enough of them, or has CR2 standard errors."""
    design = fit.require_training_data("diagnose()").design
    task = partial(_sum_cluster_weights, len(design.keys["cluster"]))
    sizes = design.reduce_without_columns(task, keys=["cluster"])
    count, effective_count = np.count_nonzero(sizes), count_effective_clusters(sizes)
    make_check = partial(Check, "few clusters", "effective count", effective_count, None)
    if round(effective_count) >= MIN_RELIABLE_CLUSTERS:
        return make_check(f"at least {MIN_RELIABLE_CLUSTERS}")
    if fit.robust_cov_type == "CR2":
        return make_check("CR2 errors in use")
    problem = f"There are only {count} clusters"
    if count >= MIN_RELIABLE_CLUSTERS:
        problem = f"The {count:,} clusters are so unequal that they count as {effective_count:.0f}"
    finding = f"{problem}, so the clustered standard errors tend to be too small."
    return make_check(f"below {MIN_RELIABLE_CLUSTERS}", 1 / effective_count, finding)


def list_single_cluster_coefficients(fit: Fit) -> list[str]:
    """Return the labels of the slopes that depend on one cluster, and so have no clustered error.

    The terms of a factor that is nested in the clusters are omitted, as fixed effects would be.
    """
    if not has_clustered_errors(fit):
        return []
    is_undefined = np.isnan(fit.standard_errors) & np.isfinite(fit.coefficients)
    if not (undefined_labels := set(compress(fit.coefficient_labels, is_undefined))):
        return []
    rows, names, factor_columns = read_candidate_columns(fit)
    cluster_columns = _get_cluster_columns(fit, rows)
    nested_names = {
        name
        for name in set(names).intersection(factor_columns)
        if _is_within_clusters(pd.factorize(rows.columns[name].values)[0], cluster_columns)
    }
    return [
        label
        for term in fit.model_spec.terms
        if nested_names.isdisjoint(fit.model_spec.list_term_columns(term))
        for label in fit.list_term_labels(term)
        if label in undefined_labels
    ]


def check_single_cluster(fit: Fit) -> Check | None:
    """Return a failed check if a slope depends on one cluster, and otherwise None."""
    if not (labels := list_single_cluster_coefficients(fit)):
        return None
    finding = (
        f"There is no standard error for {format_list(labels, limit=3)}: the effect of a single "
        "cluster cannot be separated from that cluster's error. No cluster-robust method gives "
        "one, including CR2 and the wild bootstrap. That needs data from more such clusters."
    )
    return Check("single cluster", "coefficients", len(labels), None, "no std. error", 1.0, finding)


def _get_cluster_columns(fit: Fit, rows: Batch) -> list[Column]:
    bound_formula = fit.require_training_data("diagnose()").bound_formula
    return [rows.columns[name] for name in bound_formula.get_key_columns("cluster")]


def _is_within_clusters(codes: IndexArray, cluster_columns: list[Column]) -> bool:
    """Return whether each level of `codes` is within one cluster, for any of `cluster_columns`."""
    _, first_rows, level_indices = np.unique(codes, return_index=True, return_inverse=True)
    return any(
        (column.values == column.values[first_rows][level_indices]).all()
        for column in cluster_columns
    )


def _sum_cluster_weights(cluster_count: int, block: Block) -> Array:
    return np.bincount(block.keys["cluster"], block.w, cluster_count)


def find_groupings(fit: Fit) -> list[Grouping]:
    """Return the groupings among the first `_MAX_OBSERVATIONS` observations of the training data.

    A grouping has at least `_MIN_LEVELS` levels, with two rows each on average. To tell it from an
    omitted predictor, its levels must be contiguous or balanced, as in a design, unless it is text
    with many levels. The periods of a single time series are not groupings. A multinomial fit has a
    grouping for each column and level of the response.
    """
    rows, names, factor_columns = read_candidate_columns(fit)
    codes_by_name = {
        name: codes for name in names if (codes := _encode_grouping(rows.columns[name])) is not None
    }
    if not codes_by_name:
        return []
    if fit.has_equations:
        residual_rows, min_variance = compute_equation_residuals(fit, rows), 0.0
    else:
        sample = ResidualSample.from_rows(fit, rows)
        residual_rows, min_variance = sample.pearson_residuals[None], sample.min_variance
    cluster_columns = _get_cluster_columns(fit, rows)
    groupings = [
        _measure_grouping(
            name, codes, residuals, name in factor_columns, cluster_columns, min_variance
        )
        for residuals in residual_rows - residual_rows.mean(axis=1, keepdims=True)
        for name, codes in codes_by_name.items()
        if not _is_time_series(codes, residuals)
    ]
    test_count = sum(not grouping.is_in_model for grouping in groupings)
    return [
        replace(grouping, pvalue=min(grouping.pvalue * test_count, 1.0)) for grouping in groupings
    ]


def read_candidate_columns(fit: Fit) -> tuple[Batch, list[str], Collection[str]]:
    """Return the first observations, the columns that may group them, and the model's factors."""
    bound_formula, model_spec = (
        fit.require_training_data("diagnose()").bound_formula,
        fit.model_spec,
    )
    factor_columns = model_spec.list_node_columns(
        *map(model_spec.unwrap_factor, model_spec.factors),
        *model_spec.expanded_terms.grouping_nodes,
    )
    excluded_columns = {*model_spec.column_types, fit.options.weights, fit.options.freq_weights}
    other_columns = [
        name for name in bound_formula.original_source.names if name not in excluded_columns
    ]
    names = [*factor_columns, *other_columns[:_MAX_OTHER_COLUMNS]]
    try:
        rows = _read_first_observations(fit, names)
    except DataError:  # a column that the fit does not use need not be valid
        names = [name for name in names if _is_readable(fit, name)]
        rows = _read_first_observations(fit, names)
    return rows, names, factor_columns


def _is_readable(fit: Fit, name: str) -> bool:
    try:
        _read_first_observations(fit, [name])
    except DataError:
        return False
    return True


def _read_first_observations(fit: Fit, extra_columns: list[str]) -> Batch:
    """Return the first used rows with `extra_columns`, repeated by their frequency weights."""
    used_rows = fit.get_reported_design("diagnose()").rows
    columns = list(dict.fromkeys([*used_rows.columns, *extra_columns]))
    batches, observation_count = [], 0
    source = fit.require_training_data("diagnose()").bound_formula.source
    for batch, _ in source.iter_results(columns, used_rows.row_filter):
        batches += [batch] if len(batch) else []
        observation_count += batch.observation_count
        if observation_count >= _MAX_OBSERVATIONS:
            break
    rows = concatenate_batches(batches)
    row_indices = np.arange(min(observation_count, _MAX_OBSERVATIONS))
    if rows.frequencies is not None:
        row_indices = np.searchsorted(rows.frequencies.cumsum(), row_indices, side="right")
    return replace(rows.take_rows(row_indices), frequencies=None)


def _encode_grouping(column: Column) -> IndexArray | None:
    """Return level codes in order of first appearance, or None if `column` is not a grouping."""
    is_text = column.kind == "factor"
    if column.missing_mask is not None or not (is_text or column.kind == "number"):
        return None
    if not is_text and (column.values != np.round(column.values)).any():
        return None
    codes = pd.factorize(column.values)[0]
    counts = np.bincount(codes)
    if not _MIN_LEVELS <= len(counts) <= len(codes) / 2:
        return None
    is_balanced = np.mean(counts == np.median(counts)) >= 0.75
    is_identifier = is_text and len(counts) >= _MIN_IDENTIFIER_LEVELS
    return codes if is_balanced or is_identifier or _is_contiguous(codes) else None


def _is_contiguous(codes: IndexArray) -> bool:
    return bool((np.diff(codes) >= 0).all())


def _is_time_series(codes: IndexArray, residuals: FloatArray) -> bool:
    """Return whether the levels are contiguous and the autocorrelation continues across them."""
    if not _is_contiguous(codes):
        return False
    # Ranks keep a few outliers from deciding the answer.
    ranks = pd.Series(residuals).rank()
    is_boundary = np.diff(codes, append=codes[-1]) > 0
    with np.errstate(all="ignore"):
        within, across = (ranks[mask].corr(ranks.shift(-1)) for mask in (~is_boundary, is_boundary))
    return bool(across > max(within / 2, 1.645 / np.sqrt(is_boundary.sum())))


def _measure_grouping(
    name: str,
    codes: IndexArray,
    residuals: FloatArray,
    is_in_model: bool,
    cluster_columns: list[Column],
    min_variance: float,
) -> Grouping:
    test = run_group_means_test(codes, residuals, np.ones(len(codes)), min_variance=min_variance)
    counts = np.bincount(codes)
    level_size = (len(codes) - counts @ counts / len(codes)) / (len(counts) - 1)
    return Grouping(
        name,
        len(counts),
        count_effective_clusters(counts),
        float((test.statistic - 1) / (test.statistic - 1 + level_size)),
        test.pvalue,
        is_in_model,
        _is_contiguous(codes),
        _is_within_clusters(codes, cluster_columns),
    )
