"""Merged moments against the two-pass moments of all the rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array

from formulareg.design.blocks import Block
from formulareg.design.sparse_terms import SparseColumns
from formulareg.estimation.by_groups import ByGroupMoments
from formulareg.estimation.moments import Moments

# Group 0 is only in the first part, group 2 only in the second, and group 3 in neither.
GROUP_CODES = np.repeat([0, 1, 2], 10)
GROUP_COUNT = 4
PARTS = np.split(np.arange(30), [14])
VALUES = np.random.default_rng(0).normal(3, 1, size=(4, 30))
with_and_without_weights = pytest.mark.parametrize(
    "weights", [None, np.linspace(0.5, 4, 30)], ids=["unweighted", "weighted"]
)


def compute_expected_moments(codes, weights):
    """Return the weight, means and centered cross-products of each non-empty group."""
    weights = np.ones(len(codes)) if weights is None else weights
    groups = [(VALUES[:, codes == code], weights[codes == code]) for code in np.unique(codes)]
    return (
        np.array([w.sum() for _, w in groups]),
        np.column_stack([np.average(x, axis=1, weights=w) for x, w in groups]),
        np.dstack([np.cov(x, aweights=w, ddof=0) * w.sum() for x, w in groups]),
    )


@with_and_without_weights
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("is_absorbed", [False, True])
def test_merged_moments_equal_pooled_moments(weights, is_sparse, is_absorbed):
    block = Block(VALUES, weights, GROUP_CODES if is_absorbed else None)
    if is_sparse:
        block.values = VALUES[[1, 3]]
        block.sparse_columns = SparseColumns(csr_array(VALUES[[0, 2]].T), np.array([0, 2]))
    first, second = (Moments.from_block(block.take_rows(rows), GROUP_COUNT) for rows in PARTS)
    merged = first + second
    group_weights, means, grams = compute_expected_moments(GROUP_CODES * is_absorbed, weights)
    assert merged.observation_count == 30
    assert_allclose(merged.group_weights[:3], group_weights, rtol=1e-12)
    assert_allclose(merged.group_means[:, :3], means, rtol=1e-12)
    assert_allclose(merged.cross, grams.sum(axis=2), atol=1e-11, rtol=0)


@with_and_without_weights
def test_merged_by_group_moments_equal_those_of_each_group(weights):
    block, group_ids = Block(VALUES, weights, keys={"by": GROUP_CODES}), np.arange(GROUP_COUNT)
    first, second = (ByGroupMoments.from_block(group_ids, block.take_rows(rows)) for rows in PARTS)
    merged = first + second
    group_weights, means, grams = compute_expected_moments(GROUP_CODES, weights)
    assert_allclose(merged.group_weights, [*group_weights, 0], rtol=1e-12)
    assert_allclose(merged.origin[:, None] + merged.shift[:, :3], means, rtol=1e-12)
    assert_allclose(merged.gram, np.dstack([grams, np.zeros((4, 4))]), atol=1e-11, rtol=0)
