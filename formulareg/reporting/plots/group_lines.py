"""The fitted lines of single groups of a mixed model, for the plot of fitted values."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import numpy as np

from formulareg.data.columns import Batch, Level
from formulareg.model.fit import Fit
from formulareg.model.row_mapping import map_new_rows
from formulareg.reporting.render.charts import Line
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.estimation.mixed.solution import MixedSolution

_MAX_GROUPS = 100


class GroupLines:
    """Builder of a line for each group of one factor, with the other factors' effects at zero.

    The factor has a random slope in the plotted variable `name` if any has, and otherwise the
    fewest levels. The groups are those of `rows`, or a sample of `_MAX_GROUPS` of them.

    Attributes
    ----------
    notes : list of str
        The sentence for the caption.
    """

    def __init__(self, fit: Fit, rows: Batch, name: str) -> None:
        solution, factors = cast("MixedSolution", fit.solution), fit.model_spec.random_factors

        def has_slope(index: int) -> bool:
            terms = (term for effect in factors[index].terms for term in effect.terms)
            nodes = (node for term in terms for node in term)
            return name in fit.model_spec.list_node_columns(*nodes)

        level_counts = [int(mask.sum()) for mask in solution.level_masks]
        index = min(range(len(factors)), key=lambda i: (not has_slope(i), level_counts[i]))
        self._fit, self._rows, self._index, self._modes = fit, rows, index, solution.modes[index]
        codes = map_new_rows(
            fit, rows, lambda block: block.random_columns[index].codes.astype(float)
        )[0]
        self._row_codes = codes.astype(int)
        self._levels = np.random.default_rng(0).permutation(np.unique(self._row_codes))
        self._levels = self._levels[:_MAX_GROUPS]
        subject = f"the levels of {factors[index].label}"
        if len(self._levels) < level_counts[index]:
            subject = f"{len(self._levels)} of {subject}"
        self.notes = [f"The faint lines are {subject}, around the population's fit."]

    def build_line(
        self,
        grid: FloatArray,
        batch: Batch,
        predictions: FloatArray,
        condition: Mapping[str, Level],
        condition_index: int,
    ) -> Line:
        """Return the lines of the groups that have a row with the values in `condition`.

        `batch` has a row for each axis position in `grid`, and `predictions` are the population's
        predictions for those rows, on the model's scale.
        """
        codes = self._row_codes
        for name, level in condition.items():
            codes = codes[self._rows.columns[name].factor.to_numpy() == level]
        values = map_new_rows(
            self._fit,
            batch,
            lambda block: block.random_columns[self._index].values,
            len(self._modes),
            "missing",
        )
        lines = predictions + self._modes[:, np.intersect1d(self._levels, codes)].T @ values
        y = np.c_[lines, np.full(len(lines), np.nan)].ravel()
        x = np.tile(np.append(grid, np.nan), len(lines))
        return Line(x, y, condition_index if condition else 7, is_faint=True)
