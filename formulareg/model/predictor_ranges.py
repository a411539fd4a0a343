"""The minimum and maximum of each continuous predictor in a batch of rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, zip_longest

import numpy as np

from formulareg.data.columns import Batch
from formulareg.design.encoding.apply_spec import cast_to_training_schema
from formulareg.design.formula_functions import resolve_builtin_name
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.design.transforms.indicators import iter_numeric_nodes
from formulareg.formula.tree import Call, Node
from formulareg.type_aliases import FloatArray, MaskArray

_PERIODIC_FUNCTIONS = ("sin", "cos", "fourier", "cc", "quarter", "month", "weekday", "hour")


def list_continuous_predictors(model_spec: ModelSpec) -> list[str]:
    """Return the numeric and date columns used other than through factors or periodic functions."""

    def iter_aperiodic_nodes(node: Node) -> Iterator[Node]:
        children = node.children
        if isinstance(node, Call):
            if resolve_builtin_name(node.function) in _PERIODIC_FUNCTIONS:
                return
            # A smooth has a margin for each of its first arguments.
            margins = getattr(model_spec.fitted_transforms.get(node.key), "margins", ())
            children = tuple(
                child
                for child, margin in zip_longest(children, margins)
                if margin is None or not margin.spline.is_cyclic
            )
        elif not children:
            yield node
        for child in children:
            yield from iter_aperiodic_nodes(child)

    variables = model_spec.expanded_terms.variables
    nodes = (
        numeric_node
        for key, node in variables.items()
        if key not in model_spec.factors
        for numeric_node in iter_numeric_nodes(node, model_spec.fitted_transforms)
    )
    names = model_spec.list_node_columns(*chain.from_iterable(map(iter_aperiodic_nodes, nodes)))
    return [name for name in names if model_spec.column_types[name] in ("number", "date")]


@dataclass(frozen=True, eq=False)
class PredictorRanges:
    """Mergeable ranges of the columns of `list_continuous_predictors`.

    Attributes
    ----------
    bounds : ndarray of shape (2, n_predictors)
        The minima and maxima, with dates as days since 1970. NaN for a column with no values.
    """

    bounds: FloatArray

    @classmethod
    def from_batch(cls, model_spec: ModelSpec, names: list[str], batch: Batch) -> PredictorRanges:
        """Find the ranges of the columns `names` in `batch`, ignoring missing values."""
        bounds = np.full((2, len(names)), np.nan)
        if len(batch):
            batch = replace(batch, columns={name: batch.columns[name] for name in names})
            for index, column in enumerate(
                cast_to_training_schema(model_spec, batch).columns.values()
            ):
                values = column.to_float64()
                bounds[:, index] = np.fmin.reduce(values), np.fmax.reduce(values)
        return cls(bounds)

    def __add__(self, other: PredictorRanges) -> PredictorRanges:
        minima = np.fmin(self.bounds[0], other.bounds[0])
        return PredictorRanges(np.array([minima, np.fmax(self.bounds[1], other.bounds[1])]))

    def is_far_outside(self, values: FloatArray) -> MaskArray:
        """Return a mask of the `values`, of shape (k, n_predictors), over half a range outside."""
        minima, maxima = self.bounds
        with np.errstate(invalid="ignore", over="ignore"):
            margins = (maxima - minima) / 2
            return np.asarray((values < minima - margins) | (values > maxima + margins))
