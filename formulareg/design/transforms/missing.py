"""Formula functions that accept missing values: `is.na`, `impute` and `addNA`.

Rows in which their argument is missing are not dropped, and are flagged in its `missing_mask`.
"""

from dataclasses import dataclass, replace
from typing import override

import numpy as np

from formulareg.data.columns import Column, Level
from formulareg.design.argument_checks import require_column
from formulareg.design.factors import FactorCoding
from formulareg.design.transforms.accumulators import (
    StatefulTransform,
    Transform,
    compute_quantiles,
)
from formulareg.design.transforms.levels import RelabelTransform, count_levels
from formulareg.errors import DataError


def is_na(x: object) -> Column:
    """Return a boolean column that is True where `x` is missing or NaN."""
    column = require_column(x)
    is_undefined = column.values < 0 if column.kind == "factor" else np.isnan(column.to_float64())
    return Column(
        "boolean",
        is_undefined if column.missing_mask is None else is_undefined | column.missing_mask,
    )


@dataclass(frozen=True)
class ImputeTransform(Transform):
    """A transform that replaces missing values with `fill_value`."""

    fill_value: Level

    @override
    def apply_to_columns(self, *columns: Column) -> Column:
        column, missing_mask = columns[0], columns[0].missing_mask
        if missing_mask is None:
            return column
        if column.kind == "factor":
            levels = list(dict.fromkeys([*column.levels, self.fill_value]))
            codes = np.where(
                missing_mask, levels.index(self.fill_value), column.values.astype(np.intp)
            )
            return replace(column, values=codes, levels=levels, missing_mask=None)
        filled_values = np.where(missing_mask, self.fill_value, column.to_float64())
        return (
            Column("boolean", filled_values)
            if column.kind == "boolean"
            else column.with_numeric_values(filled_values)
        )


def fit_impute(x: Column) -> StatefulTransform[Transform]:
    """Fit `impute`, with the mode of a factor or boolean column and the median of any other."""
    if x.kind in ("factor", "boolean"):
        levels, counts_by_level = yield from count_levels()
        if not levels:
            raise DataError("Every value is missing in the rows used.")
        return ImputeTransform(max(levels, key=counts_by_level.__getitem__))
    (median,) = yield from compute_quantiles(np.array([0.5]))
    return ImputeTransform(float(median))


def fit_add_na(x: Column) -> StatefulTransform[Transform]:
    """Fit R's `addNA`: missing values become the level "NA", or "<NA>" if that name is taken."""
    levels = tuple((yield from count_levels()).levels)
    return RelabelTransform(
        FactorCoding(levels), levels, missing_level="<NA>" if "NA" in levels else "NA"
    )


FUNCTIONS = {"is.na": is_na}
STATEFUL_TRANSFORMS = {"impute": fit_impute, "addNA": fit_add_na}
