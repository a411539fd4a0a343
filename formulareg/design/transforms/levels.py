"""Transforms that recode factor levels: `lump`, `interaction` and `factor(labels=...)`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, override

import numpy as np

from formulareg.data.columns import Column, Level, factorize_columns
from formulareg.design.argument_checks import require_column, require_integer
from formulareg.design.factors import (
    UNSEEN_CODE,
    FactorCoding,
    ObservedLevels,
    build_categorical,
    normalize_level,
)
from formulareg.design.transforms.accumulators import RawColumnRequest, StatefulTransform, Transform
from formulareg.errors import DataError, FormulaError
from formulareg.messages import format_count, format_list
from formulareg.type_aliases import IndexArray

OTHER_LEVEL = "Other"


class LevelCounts(NamedTuple):
    """The observed levels of a factor, in order, and the number of observations of each."""

    levels: list[Level]
    counts_by_level: dict[Level, float]


def count_levels() -> StatefulTransform[LevelCounts]:
    """Count the observations of each level of the calling transform's column, in one pass."""
    observed_levels, counts_by_level = yield RawColumnRequest(_accumulate_levels)
    return LevelCounts(observed_levels.list_ordered_levels(), counts_by_level)


def _accumulate_levels(
    column: Column, frequencies: IndexArray | None
) -> tuple[ObservedLevels, dict[Level, float]]:
    """Return the observed levels of `column`, and the number of observations of each level."""
    factor = column.factor
    if factor.has_unmatched_values:
        raise DataError(str(factor.parse_error))
    # Shift the codes by 1 so that missing values (-1) fall in a bin that is dropped.
    row_counts = np.bincount(
        factor.values.astype(np.intp) + 1, frequencies, len(factor.levels) + 1
    )[1:]
    observed_levels = ObservedLevels.from_factor(factor)
    return observed_levels, dict(zip(factor.levels, row_counts.tolist(), strict=True))


@dataclass(frozen=True, eq=False)
class RelabelTransform(Transform):
    """A many-to-one mapping from the training levels of a factor to new levels.

    Attributes
    ----------
    training_coding : FactorCoding
        The levels to map from.
    target_levels : tuple
        The new level for each level of `training_coding`.
    unseen_level : Level or None
        The new level for any other level. If None, such a level keeps its name.
    missing_level : Level or None
        The new level for missing values. If None, they stay missing.
    """

    training_coding: FactorCoding
    target_levels: tuple[Level, ...]
    unseen_level: Level | None = None
    missing_level: Level | None = None

    @override
    def apply_to_columns(self, *columns: Column) -> Column:
        factor = build_categorical(columns[0])
        fallback_levels = tuple(
            fallback for fallback in (self.unseen_level, self.missing_level) if fallback is not None
        )
        target_levels = [
            (self.unseen_level or level) if index == UNSEEN_CODE else self.target_levels[index]
            for level, index in zip(
                factor.levels, self.training_coding.build_code_map(factor), strict=False
            )
        ]
        regular_levels = (level for level in self.target_levels if level not in fallback_levels)
        levels = dict.fromkeys([*regular_levels, *fallback_levels, *target_levels])
        level_indices = {level: index for index, level in enumerate(levels)}
        codes = np.array([*map(level_indices.get, target_levels), -1])[factor.values]
        if self.missing_level is not None and columns[0].missing_mask is not None:
            codes[columns[0].missing_mask] = level_indices[self.missing_level]
        return replace(
            factor,
            values=codes,
            levels=tuple(levels),
            ordered=True,
            reserved_levels=(*factor.reserved_levels, *fallback_levels),
        )


def fit_lump(x: Column, min: object = 10) -> StatefulTransform[Transform]:
    """Fit `lump`: unseen levels, and those with fewer than `min` observations, become "Other"."""
    min_count = require_integer("min", min, 1, 10**12)
    levels, counts_by_level = yield from count_levels()
    target_levels = tuple(
        level if counts_by_level[level] >= min_count else OTHER_LEVEL for level in levels
    )
    return RelabelTransform(FactorCoding(tuple(levels)), target_levels, unseen_level=OTHER_LEVEL)


def fit_labeled_factor(
    x: Column, levels: object = None, labels: object = None
) -> StatefulTransform[Transform]:
    """Fit R's `factor(x, levels, labels)`. Levels with the same label are merged.

    Raise `DataError` if `levels` omits an observed level, or `labels` has the wrong length.
    """
    if not isinstance(labels, tuple) or not isinstance(levels, tuple | None):
        raise FormulaError('levels and labels must be lists, such as c("low", "high").')
    observed_levels = (yield from count_levels()).levels
    coding = FactorCoding(tuple(observed_levels) if levels is None else levels)
    if unlisted_levels := [
        repr(level) for level in observed_levels if coding.find_code(level) == UNSEEN_CODE
    ]:
        raise DataError(
            f"The data has {format_list(unlisted_levels)}, which levels= does not list."
        )
    if len(labels) != len(coding.levels):
        raise DataError(
            f"labels has {format_count(len(labels), 'value')}, but the levels are "
            f"{format_list(coding.levels)}. Specify levels=, and one label for each level."
        )
    return RelabelTransform(coding, labels)


@dataclass(frozen=True)
class InteractionTransform(Transform):
    """A factor with one level for each combination of its arguments' levels.

    Attributes
    ----------
    level_names : tuple of str
        The combinations observed in training, in order. Unseen ones are appended to these.
    separator : str
        The text between the levels in a name.
    """

    level_names: tuple[str, ...]
    separator: str

    @classmethod
    def from_combinations(
        cls, combinations: Iterable[Sequence[Level]], separator: str
    ) -> InteractionTransform:
        """Build the factor whose training levels are `combinations`, in that order."""
        return cls(tuple(_format_combination(item, separator) for item in combinations), separator)

    @override
    def apply_to_columns(self, *columns: Column) -> Column:
        codes, combinations = factorize_columns(columns)
        level_names = [
            _format_combination(combination, self.separator) for combination in combinations
        ]
        level_indices = {
            name: index
            for index, name in enumerate(dict.fromkeys([*self.level_names, *level_names]))
        }
        recoding = np.array([*map(level_indices.get, level_names), -1])
        return Column("factor", recoding[codes], tuple(level_indices), ordered=True)


def fit_interaction(
    *args: object, sep: object = ".", drop: object = True
) -> StatefulTransform[Transform]:
    """Fit R's `interaction`, in which the first factor's level varies fastest.

    `drop` is ignored: unobserved combinations are always dropped, as R's `lm` does.
    """
    columns = [require_column(column) for column in args]
    observed_levels, combinations = yield RawColumnRequest(_accumulate_combinations)
    codings = [
        FactorCoding.from_levels(column_levels.list_ordered_levels(), column, strict=False)
        for column_levels, column in zip(observed_levels, columns, strict=True)
    ]

    def compute_sort_key(combination: Sequence[Level]) -> list[int]:
        return [
            coding.find_code(level) for coding, level in zip(codings, combination, strict=True)
        ][::-1]

    transform = InteractionTransform.from_combinations(
        sorted(combinations, key=compute_sort_key), str(sep)
    )
    if len(set(transform.level_names)) < len(transform.level_names):
        raise DataError(
            f'With sep="{sep}", two combinations of levels have the same name. Use another '
            'separator, such as "|".'
        )
    return transform


def _accumulate_combinations(
    *columns: Column, frequencies: IndexArray | None
) -> tuple[tuple[ObservedLevels, ...], dict[tuple[Level, ...], int]]:
    """Return each column's observed levels, and a dict keyed by the observed combinations."""
    observed_levels = tuple(ObservedLevels.from_factor(column.factor) for column in columns)
    return observed_levels, dict.fromkeys(factorize_columns(columns)[1], 1)


def _format_combination(combination: Sequence[Level], separator: str) -> str:
    return separator.join(
        level if isinstance(level, str) else normalize_level(level) for level in combination
    )


STATEFUL_TRANSFORMS = {"lump": fit_lump, "interaction": fit_interaction}
