"""Detection of the rows that lack a value that the formula needs.

A missing value in a column drops the row, unless the column is imputed or every variable that uses
it handles missing values itself, as `impute(x)` and `ifelse(is.na(x), 0, x)` do.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import filterfalse
from typing import TYPE_CHECKING

import numpy as np

from formulareg.data.columns import Batch
from formulareg.design.formula_functions import is_cut_at_quantiles
from formulareg.design.interpreter import compute_missing_mask
from formulareg.formula.shifts import MISSING_VALUE_FUNCTIONS
from formulareg.formula.tree import Call, Node, collect_names
from formulareg.runtime.arrays import combine_masks
from formulareg.type_aliases import MaskArray

if TYPE_CHECKING:
    from formulareg.design.interpreter import Interpreter
    from formulareg.design.plan import FormulaPlan


@dataclass(frozen=True)
class RequiredColumns:
    """The columns to read, and the conditions under which a row is complete.

    The sum of two instances requires what either of them does.

    Attributes
    ----------
    nullable_columns : frozenset of str
        The members of `columns` in which a missing value does not by itself drop the row.
    missing_aware_variables : tuple of (Interpreter, Node)
        The variables that handle or produce missing values. They drop a row if their result is
        missing.
    """

    columns: tuple[str, ...]
    nullable_columns: frozenset[str] = frozenset()
    missing_aware_variables: tuple[tuple[Interpreter, Node], ...] = ()

    @classmethod
    def from_plan(
        cls,
        interpreter: Interpreter,
        plan: FormulaPlan,
        columns: Collection[str],
        required: Iterable[str] = (),
    ) -> RequiredColumns:
        """Derive the requirements of the terms of `plan`, which read `columns`.

        The columns in `required` must be non-missing, however the terms use them.
        """
        missing_aware_nodes = plan.missing_aware_nodes
        if not missing_aware_nodes and not interpreter.imputed_columns:
            return cls(tuple(columns))
        non_nullable_names = collect_names(filterfalse(can_handle_missing, plan.terms.nodes))
        nullable_columns = (
            collect_names(missing_aware_nodes) - non_nullable_names | interpreter.imputed_columns
        ).difference(required)
        return cls(
            tuple(columns),
            frozenset(nullable_columns),
            tuple((interpreter, node) for node in missing_aware_nodes),
        )

    def __add__(self, other: RequiredColumns) -> RequiredColumns:
        required = {
            name
            for operand in (self, other)
            for name in operand.columns
            if name not in operand.nullable_columns
        }
        return RequiredColumns(
            tuple(dict.fromkeys([*self.columns, *other.columns])),
            (self.nullable_columns | other.nullable_columns) - required,
            self.missing_aware_variables + other.missing_aware_variables,
        )

    def compute_missing_masks(self, batch: Batch) -> dict[str, MaskArray]:
        """Return boolean masks of the rows to drop, by the column or variable that is missing.

        Each mask has shape (n_rows,). Columns that `batch` does not have are not checked, nor are
        the variables that use them, since new data needs no response.
        """
        missing_masks = {
            name: column.missing_mask
            for name in self.columns
            if (column := batch.columns.get(name)) is not None
            and column.missing_mask is not None
            and name not in self.nullable_columns
        }
        for interpreter, node in self.missing_aware_variables:
            if collect_names([node]).intersection(self.columns) <= batch.columns.keys():
                with np.errstate(all="ignore"):
                    missing_mask = compute_missing_mask(interpreter, node, batch)
                if missing_mask is not None and missing_mask.any():
                    missing_masks[node.text] = missing_mask
        return missing_masks

    def compute_incomplete_mask(self, batch: Batch) -> MaskArray | None:
        """Return the union of `compute_missing_masks(batch)`, or None if there are no masks."""
        return combine_masks(self.compute_missing_masks(batch).values())


def can_handle_missing(node: Node) -> bool:
    """Return whether `node` can be missing in different rows than its input columns are."""
    return any(
        descendant.text == "NA"
        or is_cut_at_quantiles(descendant)
        or (
            isinstance(descendant, Call)
            and (descendant.function in MISSING_VALUE_FUNCTIONS or "na.rm" in descendant.keywords)
        )
        for descendant in node.iter_nodes()
    )
