"""The clustering dimensions of a design, and the fixed effects that are nested in them."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from formulareg.data.columns import Batch
from formulareg.design.rows.group_codes import GroupKey
from formulareg.estimation.covariance.degenerate_directions import ClusterRange
from formulareg.type_aliases import MaskArray

if TYPE_CHECKING:
    from formulareg.design.design import Design

# A sample of this size usually shows that a factor is not nested, which saves a full pass.
_NESTING_SAMPLE_ROWS = 20_000


def get_cluster_keys(design: Design) -> dict[str, GroupKey]:
    """Return the keys of the clustering dimensions and of their intersections, by name."""
    return {name: key for name, key in design.keys.items() if name.split()[0] == "cluster"}


def get_cluster_dimensions(design: Design) -> dict[str, GroupKey]:
    """Return the cluster keys that are not intersections."""
    return {
        name: key
        for name, key in get_cluster_keys(design).items()
        if len(key.group_codes.levels) == 1
    }


def find_nested_levels(design: Design, effect_key: GroupKey) -> MaskArray:
    """Return a mask of the levels of `effect_key` whose rows are all in one cluster.

    The shape is (n_levels,). Nesting in any one clustering dimension is sufficient.
    """
    is_nested = np.zeros(len(effect_key), bool)
    for cluster_key in get_cluster_dimensions(design).values():
        cluster_range = design.rows.reduce(partial(_compute_cluster_range, effect_key, cluster_key))
        is_nested |= cluster_range.min_cluster == cluster_range.max_cluster
    return is_nested


def is_nested_in_clusters(design: Design, effect_key: GroupKey) -> bool:
    """Return whether, in some dimension, every level of `effect_key` lies within one cluster."""
    dimensions = get_cluster_dimensions(design).values()
    return any(_is_nested(design, effect_key, cluster_key) for cluster_key in dimensions)


def _is_nested(design: Design, effect_key: GroupKey, cluster_key: GroupKey) -> bool:
    if effect_key.group_codes is cluster_key.group_codes:
        return True
    compute_range = partial(_compute_cluster_range, effect_key, cluster_key)
    first_rows = design.rows.first_batch.take_rows(slice(0, _NESTING_SAMPLE_ROWS))
    return bool(compute_range(first_rows).is_nested and design.rows.reduce(compute_range).is_nested)


def _compute_cluster_range(
    effect_key: GroupKey, cluster_key: GroupKey, batch: Batch
) -> ClusterRange:
    return ClusterRange.from_codes(
        effect_key.encode_batch(batch), len(effect_key), cluster_key.encode_batch(batch)
    )
