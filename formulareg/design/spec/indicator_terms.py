"""The calls of `i()` in a `ModelSpec`, whose levels its factor codings do not cover."""

from dataclasses import dataclass

import numpy as np

from formulareg.data.columns import Batch, Column, factorize_columns
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.design.transforms.indicators import Cell, IndicatorTransform
from formulareg.formula.tree import Call
from formulareg.type_aliases import IndexArray, MaskArray


@dataclass(frozen=True)
class IndicatorCall:
    """A call of `i()` in `model_spec`, with its fitted transform."""

    model_spec: ModelSpec
    node: Call
    transform: IndicatorTransform

    def _evaluate_factors(self, batch: Batch) -> list[Column]:
        nodes = self.node.children[: len(self.transform.factors)]
        return self.model_spec.interpreter.evaluate_columns(nodes, batch)

    def find_unseen_rows(self, batch: Batch) -> MaskArray:
        """Return a mask, of shape (n_rows,), of the rows of `batch` at an unseen level."""
        return self.transform.find_unseen_rows(*self._evaluate_factors(batch))

    def count_rows(self, batch: Batch) -> IndexArray:
        """Return the number of rows of `batch` in each column, and last, at the omitted levels."""
        indices = self.transform.find_column_indices(*self._evaluate_factors(batch))
        return np.bincount(indices[indices >= 0], minlength=len(self.transform.cells) + 1)

    def list_cells(self, batch: Batch) -> list[Cell]:
        """Return the distinct levels, or pairs of levels, in `batch`."""
        return list(factorize_columns(self._evaluate_factors(batch))[1])

    def check_selections(self) -> None:
        """Raise `FormulaError` if `ref` or `keep` matches no level, or if they leave no column."""
        self.model_spec.interpreter.call_at_node(self.node, self.transform.check_selections)


def list_indicator_calls(model_spec: ModelSpec) -> list[IndicatorCall]:
    """Return the variables of `model_spec` that are calls of `i()` and not ordinary factors."""
    if not (transforms := model_spec.fitted_transforms):
        return []
    nodes = {node.key: node for node in model_spec.expanded_terms.nodes}
    return [
        IndicatorCall(model_spec, node, transform)
        for key, node in nodes.items()
        if isinstance(node, Call)
        and isinstance(transform := transforms.get(key), IndicatorTransform)
    ]
