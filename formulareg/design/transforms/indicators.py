"""The function `i()` of R's fixest: an indicator for each level, optionally times a variable."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import override

import numpy as np

from formulareg.data.columns import Column, Level, factorize_columns
from formulareg.design.argument_checks import describe_value
from formulareg.design.factors import UNDEFINED_CODE, UNSEEN_CODE, FactorCoding, ObservedLevels
from formulareg.design.transforms.accumulators import RawColumnRequest, StatefulTransform, Transform
from formulareg.design.transforms.levels import InteractionTransform
from formulareg.errors import DataError, FormulaError
from formulareg.formula.tree import Node
from formulareg.messages import format_list, format_suggestion
from formulareg.type_aliases import IndexArray, MaskArray

# A level of each factor of a call.
type Cell = tuple[Level, ...]
_SEPARATOR = ":"


@dataclass(frozen=True, eq=False)
class IndicatorFactor:
    """A categorical argument of `i()`, with the levels that get no column.

    Attributes
    ----------
    coding : FactorCoding
        The training levels, in order.
    references : tuple
        The values of `ref`, which need not be training levels.
    kept_levels : tuple or None
        The values of `keep`, or None to keep every level.
    is_date : bool
        Whether the levels are dates in ISO 8601 format.
    """

    coding: FactorCoding
    references: tuple[Level, ...] = ()
    kept_levels: tuple[Level, ...] | None = None
    is_date: bool = False

    @cached_property
    def _reference_coding(self) -> FactorCoding:
        return FactorCoding(self.references)

    @cached_property
    def _kept_coding(self) -> FactorCoding | None:
        return None if self.kept_levels is None else FactorCoding(self.kept_levels)

    def is_reference(self, level: Level) -> bool:
        """Return whether `ref` names `level`."""
        return self._reference_coding.find_code(level) != UNSEEN_CODE

    def is_omitted(self, level: Level) -> bool:
        """Return whether `ref` or `keep` leaves `level` without a column."""
        kept_coding = self._kept_coding
        is_kept = kept_coding is None or kept_coding.find_code(level) != UNSEEN_CODE
        return self.is_reference(level) or not is_kept

    def check_selections(self, suffix: str) -> None:
        """Raise `DataError` if `ref` or `keep`, named with `suffix`, matches no training level.

        As in fixest, one match is enough: `ref=c(-1, -1000)` also suits data without -1000.
        """
        for name, values in {"ref": self.references or None, "keep": self.kept_levels}.items():
            if values is None or any(self.coding.find_code(x) != UNSEEN_CODE for x in values):
                continue
            hint = format_suggestion(str(values[0]), map(str, self.coding.levels[:1000]))
            raise DataError(
                f"{name}{suffix} is {format_list(map(repr, values))}, but the rows used have no "
                f"such level. {hint}"
            )


@dataclass(frozen=True, eq=False)
class IndicatorTransform(Transform):
    """The columns of a call of `i()`: one indicator per cell, times any numeric argument.

    Attributes
    ----------
    factors : tuple of IndicatorFactor
        The one or two categorical arguments.
    cells : tuple of Cell
        The levels of each column.
    proportions : tuple of float
        The proportion of the training observations in each of `cells`. They stand in for the
        indicators of an unseen level, which is thereby averaged over the training levels.
    """

    factors: tuple[IndicatorFactor, ...]
    cells: tuple[Cell, ...]
    proportions: tuple[float, ...]

    @property
    def has_reference(self) -> bool:
        """Whether the call sets `ref` or `ref2`."""
        return any(factor.references for factor in self.factors)

    @cached_property
    def _column_indices(self) -> dict[tuple[int, ...], int]:
        return {self._encode_cell(cell): index for index, cell in enumerate(self.cells)}

    @cached_property
    def _labels(self) -> list[str]:
        return [_SEPARATOR.join(map(str, cell)) for cell in self.cells]

    def _encode_cell(self, cell: Cell) -> tuple[int, ...]:
        pairs = zip(self.factors, cell, strict=True)
        return tuple(factor.coding.find_code(level) for factor, level in pairs)

    def _find_column_index(self, cell: Cell) -> int:
        if any(map(IndicatorFactor.is_omitted, self.factors, cell, strict=True)):
            return len(self.cells)
        return self._column_indices.get(self._encode_cell(cell), UNSEEN_CODE)

    def find_column_indices(self, *columns: Column) -> IndexArray:
        """Return the index of each row's column, of shape (n_rows,), from the call's arguments.

        It is `len(cells)` for an omitted level, `UNSEEN_CODE` for a cell that training lacked, and
        `UNDEFINED_CODE` for a missing one.
        """
        codes, cells = factorize_columns(columns[: len(self.factors)])
        return np.array([*map(self._find_column_index, cells), UNDEFINED_CODE], np.intp)[codes]

    def find_unseen_rows(self, *columns: Column) -> MaskArray:
        """Return a mask, of shape (n_rows,), of the rows in a cell that training lacked."""
        return np.asarray(self.find_column_indices(*columns) == UNSEEN_CODE)

    @override
    def apply_to_columns(self, *columns: Column) -> Column:
        indices = self.find_column_indices(*columns)
        values = (indices == np.arange(len(self.cells))[:, None]).astype(float)
        values[:, indices == UNSEEN_CODE] = np.array(self.proportions)[:, None]
        values[:, indices == UNDEFINED_CODE] = np.nan
        for multiplier in columns[len(self.factors) :]:
            values *= multiplier.to_float64()
        return Column("matrix", values, self._labels)

    def check_selections(self) -> None:
        """Raise `DataError` if `ref` or `keep` matches no level, or if they leave no column."""
        for factor, suffix in zip(self.factors, ("", "2"), strict=False):
            factor.check_selections(suffix)
        if not self.cells:
            raise DataError("ref and keep omit every level in the rows used, so i() has no column.")


@dataclass(frozen=True)
class CellFactorTransform(Transform):
    """A call of `i()` without `ref`, `keep` or a numeric argument, which is an ordinary factor.

    As in fixest, its first level has no column if the model has an intercept.
    """

    cell_names: InteractionTransform | None = None

    @override
    def apply_to_columns(self, *columns: Column) -> Column:
        return self.cell_names.apply_to_columns(*columns) if self.cell_names else columns[0].factor


def fit_indicators(
    factor_var: Column,
    var: object = None,
    ref: object = None,
    keep: object = None,
    ref2: object = None,
    keep2: object = None,
) -> StatefulTransform[Transform]:
    """Fit fixest's `i()`: the indicators of the levels of `factor_var`, times `var`.

    A categorical `var` gives a column for each observed pair of levels, with its own level varying
    fastest. `ref` omits levels and `keep` selects them, as `ref2` and `keep2` do for `var`. A
    constant in the position of `var` is `ref`.
    """
    if not isinstance(var, Column | None):
        if ref is not None:
            raise FormulaError(
                f"The second argument of i must be a column, not {describe_value(var)}."
            )
        var, ref = None, var
    if isinstance(var, Column) and (var.kind == "matrix" or var.parse_error):
        var.to_float64()  # raises the reason why it is not a numeric column
    columns = [factor_var, var] if var is not None and var.kind == "factor" else [factor_var]
    if len(columns) == 1 and (ref2, keep2) != (None, None):
        raise FormulaError(
            "ref2 and keep2 require a categorical second argument, as in i(year, factor(g))."
        )
    if (ref is True and (columns[1:] or factor_var.kind == "boolean")) or ref2 is True:
        raise FormulaError(
            "ref=TRUE means the first level, which is ambiguous with a boolean or a second factor. "
            'Name the level, as in ref=2004, ref=FALSE or ref="True".'
        )
    is_ordinary_factor = (ref, keep, ref2, keep2) == (None,) * 4 and (var is None or columns[1:])
    if is_ordinary_factor and var is None:
        return CellFactorTransform()
    observed_levels, counts = yield RawColumnRequest(partial(_count_cells, len(columns)))
    factors = tuple(
        map(_build_factor, columns, observed_levels, (ref, ref2), (keep, keep2), strict=False)
    )
    # Each cell in terms of the merged levels, whose type may differ from that of one batch.
    codings = [factor.coding for factor in factors]
    cell_counts: dict[tuple[int, ...], float] = {}
    for cell, count in counts.items():
        codes = tuple(map(FactorCoding.find_code, codings, cell, strict=True))
        cell_counts[codes] = cell_counts.get(codes, 0) + count
    total_count = sum(cell_counts.values())
    proportions = {
        cell: count / total_count
        for codes, count in sorted(cell_counts.items())
        if (cell := tuple(coding.levels[code] for coding, code in zip(codings, codes, strict=True)))
        and not any(map(IndicatorFactor.is_omitted, factors, cell, strict=True))
    }
    if len({_SEPARATOR.join(map(str, cell)) for cell in proportions}) < len(proportions):
        raise DataError(
            f'Two pairs of levels have the same label, because a level contains "{_SEPARATOR}". '
            "Rename the levels."
        )
    if is_ordinary_factor:
        return CellFactorTransform(InteractionTransform.from_combinations(proportions, _SEPARATOR))
    return IndicatorTransform(factors, tuple(proportions), tuple(proportions.values()))


def _count_cells(
    factor_count: int, *columns: Column, frequencies: IndexArray | None
) -> tuple[tuple[ObservedLevels, ...], dict[Cell, float]]:
    """Return the levels of the first `factor_count` columns, and the observations in each cell."""
    factors = [column.factor for column in columns[:factor_count]]
    for factor in (factor for factor in factors if factor.has_unmatched_values):
        raise DataError(str(factor.parse_error))
    codes, cells = factorize_columns(factors)
    counts = np.bincount(codes + 1, frequencies, len(cells) + 1)[1:]
    observed_levels = tuple(map(ObservedLevels.from_factor, factors))
    return observed_levels, dict(zip(cells, counts.tolist(), strict=True))


def _build_factor(
    column: Column, observed_levels: ObservedLevels, ref: object, keep: object
) -> IndicatorFactor:
    levels = FactorCoding.from_levels(observed_levels.list_ordered_levels(), column, False).levels
    if all(isinstance(level, float) and level.is_integer() for level in levels):
        levels = tuple(map(int, levels))  # arithmetic and missing values turn years into floats
    if ref is True:  # fixest's notation for the first level
        ref = levels[:1]
    return IndicatorFactor(
        FactorCoding(levels),
        _parse_levels("ref", ref) or (),
        _parse_levels("keep", keep),
        column.kind == "date",
    )


def _parse_levels(name: str, value: object) -> tuple[Level, ...] | None:
    if value is None:
        return None
    values = value if isinstance(value, tuple) else (value,)
    if not values or not all(isinstance(item, Level) for item in values):
        raise FormulaError(
            f"{name} must be a level or a list of levels, such as c(-1, -1000), not "
            f"{describe_value(value)}."
        )
    return values


def iter_numeric_nodes(node: Node, fitted_transforms: Mapping[str, Transform]) -> Iterator[Node]:
    """Yield the variable `node` or, if it is a call of `i()`, only its numeric argument."""
    if isinstance(transform := fitted_transforms.get(node.key), IndicatorTransform):
        yield from node.children[len(transform.factors) :]
    else:
        yield node


STATEFUL_TRANSFORMS = {"i": fit_indicators}
