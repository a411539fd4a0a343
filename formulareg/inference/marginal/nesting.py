"""Detection of nested factors, and the weights with which marginal means average over them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import prod

import numpy as np

from formulareg.design.spec.model_spec import ModelSpec
from formulareg.inference.occupancy import FactorKeys, build_occupancy_masks
from formulareg.messages import format_list
from formulareg.model.fit import Fit
from formulareg.type_aliases import FloatArray, MaskArray

# Beyond these sizes, nesting is ignored and the levels get equal weights.
_MAX_LEVELS = 2000
_MAX_CELLS = 4_000_000


@dataclass(frozen=True)
class FactorNesting:
    """The nesting relations among the factors of a reference grid.

    Attributes
    ----------
    occupancy_masks : dict of tuple of str to ndarray
        Maps the keys `(*outer_keys, inner_key)` to a boolean mask of the level combinations that
        occur in the training data, with one axis per key.
    """

    occupancy_masks: dict[FactorKeys, MaskArray]

    @classmethod
    def from_fit(
        cls, fit: Fit, factor_keys: Collection[str], target_keys: Collection[str | None]
    ) -> FactorNesting:
        """Detect which of `factor_keys` are nested in others, in the data or in the formula.

        The factors in `target_keys` index the output table and are not averaged over, so nesting
        between two of them is ignored.
        """
        model_spec = fit.model_spec
        level_counts = {
            key: len(coding.levels)
            for key, coding in model_spec.factors.items()
            if key in factor_keys
        }
        candidate_keys = [
            key for key, level_count in level_counts.items() if level_count <= _MAX_LEVELS
        ]
        # Without an aliased column there is no empty cell, so equal weights are valid.
        linear_fits = fit.equation_fits if fit.has_equations else [fit]
        is_aliased = any(np.isnan(part.linear_solution.slopes).any() for part in linear_fits)
        if len(candidate_keys) < 2 or not is_aliased:
            return cls({})
        outer_keys_by_inner: dict[str, list[str]] = {}
        key_pairs: list[FactorKeys] = list(combinations(candidate_keys, 2))
        for (first_key, second_key), pair_mask in build_occupancy_masks(fit, key_pairs).items():
            for outer_key, inner_key, occupancy_mask in (
                (first_key, second_key, pair_mask),
                (second_key, first_key, pair_mask.T),
            ):
                if _is_nested_in_data(occupancy_mask):
                    is_averaged = inner_key not in target_keys or outer_key not in target_keys
                else:
                    is_averaged = inner_key not in target_keys and _is_nested_in_formula(
                        model_spec, inner_key, outer_key
                    )
                if is_averaged:
                    outer_keys_by_inner.setdefault(inner_key, []).append(outer_key)
        nested_key_sets = [
            (*outer_keys, inner_key) for inner_key, outer_keys in outer_keys_by_inner.items()
        ]
        cell_count = prod(
            level_counts[key]
            for key in {key for nested_keys in nested_key_sets for key in nested_keys}
        )
        return cls(
            build_occupancy_masks(fit, nested_key_sets)
            if nested_key_sets and cell_count <= _MAX_CELLS
            else {}
        )

    @property
    def factor_keys(self) -> list[str]:
        """Keys of all inner and outer factors, without duplicates."""
        return list(
            dict.fromkeys(key for nested_keys in self.occupancy_masks for key in nested_keys)
        )

    def compute_cell_weights(
        self, axis_keys: Sequence[str | None], target_count: int
    ) -> FloatArray:
        """Return averaging weights with one axis per entry of `axis_keys`.

        The weights sum to 1 over all but the first `target_count` axes. Within each combination of
        outer levels, the observed inner levels have equal weight. An axis that takes no part in
        nesting has length 1.
        """
        weights = np.ones([1] * len(axis_keys))
        for nested_keys, occupancy_mask in self.occupancy_masks.items():
            conditional_weights = occupancy_mask / np.maximum(
                occupancy_mask.sum(axis=-1, keepdims=True), 1
            )
            padded_weights = conditional_weights.reshape(
                *conditional_weights.shape, *[1] * (len(axis_keys) - len(nested_keys))
            )
            weights = weights * np.moveaxis(
                padded_weights, range(len(nested_keys)), list(map(axis_keys.index, nested_keys))
            )
        averaged_dims = tuple(range(target_count, len(axis_keys)))
        # A target cell without rows gets equal weights; its mean is then not estimable.
        is_empty = weights.sum(axis=averaged_dims, keepdims=True) == 0
        weights = np.where(is_empty, 1.0, weights)
        return np.asarray(weights / weights.sum(axis=averaged_dims, keepdims=True))

    def build_notes(self, model_spec: ModelSpec) -> list[str]:
        """Return one note per nested factor, naming its outer factors."""
        return [
            f"{model_spec.variable_labels[inner_key]} is nested in "
            f"{format_list(map(model_spec.variable_labels.get, outer_keys))}, "
            "so only the combinations that occur are averaged."
            for *outer_keys, inner_key in self.occupancy_masks
        ]


def _is_nested_in_data(occupancy_mask: MaskArray) -> bool:
    """Return whether each inner level occurs with at most one outer level.

    `occupancy_mask` has shape (n_outer_levels, n_inner_levels), and the inner factor must have
    more levels than the outer one.
    """
    return len(occupancy_mask) < occupancy_mask.shape[1] and bool(
        (occupancy_mask.sum(axis=0) <= 1).all()
    )


def _is_nested_in_formula(model_spec: ModelSpec, inner_key: str, outer_key: str) -> bool:
    """Return whether the terms with `inner_key` are a proper subset of those with `outer_key`.

    This is the structure that `outer / inner` expands to.
    """

    def find_terms_containing(key: str) -> set[str]:
        return {term.label for term in model_spec.terms if key in term.variables}

    return find_terms_containing(inner_key) < find_terms_containing(outer_key)
