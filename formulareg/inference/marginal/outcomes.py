"""The delta method for the predictions of a model with several equations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from formulareg.data.columns import Batch, Level
from formulareg.design.encoding.encoder import Encoder
from formulareg.estimation.multi_equation.solution import MultiEquationSolution
from formulareg.families.categorical import CategoricalFamily, Multinomial, Ordinal
from formulareg.inference.marginal.estimates import encode_design_at
from formulareg.inference.marginal.reference_grid import GridAxis, ReferenceGrid
from formulareg.model.fit import Fit
from formulareg.type_aliases import FloatArray

# The step in a linear predictor that balances the rounding and truncation errors, near 1e-11.
_DIFFERENCE_STEP = 1e-5
_MAX_CHUNK_ELEMENTS = 2**21


@dataclass(frozen=True)
class Outcomes:
    """The quantities predicted for a row: probabilities, an expected count or linear predictors.

    The methods return *delta-method weights*: for each outcome in turn, its gradient with respect
    to the parameters and then a constant. That affine function of the parameters equals the outcome
    at the estimates. `width` is the number of weights of all outcomes.

    Attributes
    ----------
    solution : MultiEquationSolution
    is_link_scale : bool
        Whether the outcomes are the linear predictors.
    axes : list of GridAxis
        The index level that labels the outcomes. It is empty if there is only one.
    """

    solution: MultiEquationSolution
    is_link_scale: bool
    axes: list[GridAxis]

    @classmethod
    def from_fit(cls, fit: Fit, scale: str | None) -> Self:
        """Return the outcomes of `fit`, which `has_equations`, on the link or response `scale`."""
        family, is_link_scale = fit.family, scale == "link"
        labels: list[Level] = family.list_prediction_labels(is_link_scale)
        if is_link_scale and isinstance(family, Multinomial):
            labels = list(family.levels[1:])
        name = fit.response_label if isinstance(family, CategoricalFamily) else "part"
        return cls(fit.equation_solution, is_link_scale, [GridAxis(name, labels)] if labels else [])

    @property
    def count(self) -> int:
        """The number of outcomes."""
        return len(self.axes[0].levels) if self.axes else 1

    @property
    def width(self) -> int:
        """The number of delta-method weights of a row."""
        return self.count * (len(self.solution.parameters) + 1)

    def move_outcomes_first(self, weights: FloatArray) -> FloatArray:
        """Convert `weights` of shape (..., width) to (n_outcomes * ..., n_parameters + 1)."""
        by_outcome = weights.reshape(-1, self.count, self.width // self.count).swapaxes(0, 1)
        return by_outcome.reshape(-1, by_outcome.shape[-1])

    def _evaluate_equations(self, design: FloatArray) -> FloatArray:
        eta = self.solution.compute_linear_predictors(design)
        eta[0] += design[-1]
        return eta

    def _linearize(self, eta: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the outcomes and their derivatives, as `family.linearize_means` does."""
        family, constants = self.solution.family, self.solution.constants
        if not self.is_link_scale:
            return family.linearize_means(eta, constants)
        loadings = np.eye(len(eta), len(eta) + len(constants))
        if isinstance(family, Ordinal):  # Only differences from the thresholds are identified.
            loadings[:, 1:] = -1 / len(constants)
        values = eta + (loadings[:, len(eta) :] @ constants)[:, None]
        return values, np.broadcast_to(loadings[..., None], (*loadings.shape, eta.shape[1]))

    def _build_weights(self, values: FloatArray, gradients: list[FloatArray]) -> FloatArray:
        parameters = self.solution.parameters
        pairs = zip(values, gradients, strict=True)
        return np.vstack(
            [
                rows
                for value, gradient in pairs
                for rows in (gradient, value - parameters @ gradient)
            ]
        )

    def linearize_design(self, design: FloatArray) -> FloatArray:
        """Return the weights, of shape (width, n_rows), for the output of `encode_design_at`."""
        values, derivatives = self._linearize(self._evaluate_equations(design))
        gradients = [self.solution.expand_derivatives(rows, design) for rows in derivatives]
        return self._build_weights(values, gradients)

    def linearize_mean(
        self, encoder: Encoder, batch: Batch, values: Mapping[str, object] | None = None
    ) -> FloatArray:
        """Return the weights of each row's outcomes, with the columns in `values` fixed."""
        return self.linearize_design(encode_design_at(encoder, batch, values))

    def linearize_mean_slope(
        self, encoder: Encoder, differentiate: Callable[[Batch], FloatArray], batch: Batch
    ) -> FloatArray:
        """Return the weights of the derivatives of each row's outcomes with respect to a variable.

        `differentiate` returns the derivatives of the design columns and the offset.
        """
        solution, design = self.solution, encode_design_at(encoder, batch)
        eta, design_slopes = self._evaluate_equations(design), differentiate(batch)
        intercept_indices = [span.start for span in solution.basis.parameter_slices[:-1]]
        parts = solution.basis.split_columns(design_slopes)
        equations = zip(solution.family.equations, solution.basis.parameter_slices, strict=False)
        eta_slopes = np.array(
            [
                solution.parameters[span][1:] @ parts[equation.part_index]
                for equation, span in equations
            ]
        )
        eta_slopes[0] += design_slopes[-1]
        derivatives = self._linearize(eta)[1]
        # The Hessian is symmetric, so one directional difference gives its product with the slopes.
        norms = np.abs(eta_slopes).max(axis=0)
        step = _DIFFERENCE_STEP * eta_slopes / np.where(norms > 0, norms, 1)
        differences = self._linearize(eta + step)[1] - self._linearize(eta - step)[1]
        gradients = []
        for first, second in zip(derivatives, differences, strict=True):
            gradient = solution.expand_derivatives(first, design_slopes)
            gradient[intercept_indices] = gradient[solution.basis.parameter_slices[-1]] = 0
            gradient += solution.expand_derivatives(second * norms / (2 * _DIFFERENCE_STEP), design)
            gradients.append(gradient)
        return self._build_weights((derivatives[:, : len(eta)] * eta_slopes).sum(axis=1), gradients)

    def average_over_grid(self, grid: ReferenceGrid) -> FloatArray:
        """Return the weights of each marginal mean: shape (n_outcomes * n_cells, n_parameters + 1).

        As in emmeans, the outcomes are computed at every point of `grid` and then averaged.
        """
        if self.is_link_scale:  # The average of a linear function needs no full grid.
            design = grid.compute_coefficient_weights()[:, 1:].T
            return self.move_outcomes_first(self.linearize_design(design).T)
        designs, proportions = grid.build_full_design()
        chunk_size = max(_MAX_CHUNK_ELEMENTS // self.width, 1)
        averages = np.zeros((len(designs), self.width))
        for average, design, point_weights in zip(averages, designs, proportions, strict=True):
            for start in range(0, len(design), chunk_size):
                rows = slice(start, start + chunk_size)
                average += self.linearize_design(design[rows].T) @ point_weights[rows]
        return self.move_outcomes_first(averages)


def compute_mean_weights(
    fit: Fit, grid: ReferenceGrid, scale: str | None
) -> tuple[list[GridAxis], FloatArray]:
    """Return the axes of any outcomes, and the contrasts that give the marginal means of `fit`.

    With one linear predictor, the means are on the link scale whatever `scale` is.
    """
    if not fit.has_equations:
        return [], grid.compute_coefficient_weights()
    outcomes = Outcomes.from_fit(fit, scale)
    return outcomes.axes, outcomes.average_over_grid(grid)
