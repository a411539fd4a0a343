"""Least squares by exhaustive search over a grid of coefficients."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from formulareg.advice import format_option_advice
from formulareg.errors import SettingError
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.estimation.solution import Linear
from formulareg.messages import format_list, validate_choice
from formulareg.solvers.settings import check_integer, check_number, setting
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem

MAX_COEFFICIENTS = 3
# Relative to the radius of the first grid. On a finer grid, losses differ only by rounding error.
_MIN_RELATIVE_RADIUS = 1e-15


@dataclass(frozen=True)
class Grid:
    """Grid search for the coefficients that minimize the mean squared error.

    The grid is repeatedly refined around its best point. If `ranges` is given, a single grid over
    those ranges is searched instead.
    """

    points: int = setting(21, "the number of grid points for each coefficient")
    ranges: Mapping[str, Sequence[float]] | None = setting(
        None, "each coefficient's lower and upper bound, as TV:0:1"
    )

    title: ClassVar[str] = "Grid Search"

    def __post_init__(self) -> None:
        check_integer("points", self.points, 5, 201)
        if not isinstance(self.ranges, Mapping | None) or any(
            np.shape(bounds) != (2,) for bounds in (self.ranges or {}).values()
        ):
            raise SettingError(
                "ranges must map each coefficient to its lower and upper bound, such as "
                f'{{"TV": (0, 1)}}, not {self.ranges!r}.'
            )
        for bound in (
            bound for term_bounds in (self.ranges or {}).values() for bound in term_bounds
        ):
            check_number("Each bound in ranges", bound, -1e300, 1e300)

    def solve(self, problem: Problem) -> Linear:
        """Fit `problem`. Raises `SettingError` if it has more than three coefficients."""
        labels = ["Intercept"] * problem.intercept + problem.labels
        if len(labels) > MAX_COEFFICIENTS:
            grid_size_text = (
                f"{self.points ** len(labels):,}"
                if len(labels) < 12
                else f"{self.points}^{len(labels)}"
            )
            raise SettingError(
                f"A grid over {len(labels)} coefficients would require {grid_size_text} "
                f"evaluations of the loss; the limit is {MAX_COEFFICIENTS} coefficients. Use "
                f"{format_option_advice(solver='ols')}."
            )
        # Least squares provides the moments, the aliased columns and the minimum loss.
        ols_fit = solve_least_squares(problem)
        slope_start = int(problem.intercept)
        notes = ols_fit.alias_notes
        if self.ranges is None:
            best_point, evaluation_count = self._search_whitened_grid(ols_fit)
        else:
            is_kept = np.r_[np.ones(slope_start), ~np.isnan(ols_fit.slopes)]
            points = self._build_grid(self._resolve_bounds(labels)) * is_kept
            losses = _compute_mse(ols_fit, points)
            best_point, evaluation_count = points[losses.argmin()], len(points)
            excess_loss = losses.min() - ols_fit.ssr / ols_fit.moments.total_weight
            if excess_loss > 1e-9 * _compute_response_scale(ols_fit) ** 2:
                notes += (
                    f"The loss at the best grid point is {excess_loss:.3g} above the "
                    "least-squares minimum.",
                )
        return Linear(
            float(best_point[0]) if slope_start else 0.0,
            np.where(np.isnan(ols_fit.slopes), np.nan, best_point[slope_start:]),
            dependencies=ols_fit.dependencies,
            objective="The mean squared error.",
            facts={"Evaluations": evaluation_count},
            notes=notes,
        )

    def _search_whitened_grid(self, ols_fit: LeastSquaresSolution) -> tuple[FloatArray, int]:
        """Return the best coefficients, with any intercept first, and the number of evaluations.

        The search uses orthonormal coordinates, in which the contours of the loss are spheres. With
        collinear columns they are elongated, and the best grid point can be far from the minimum.
        """
        moments, slope_start = ols_fit.moments, int(ols_fit.is_centered)
        if not ols_fit.rank:
            return np.zeros(len(ols_fit.slopes)), 1
        inverse_cholesky = ols_fit.inverse_cholesky * moments.total_weight**0.5
        covariances = moments.total_cross(ols_fit.is_centered)[:-1, -1] / moments.total_weight
        optimum = np.r_[np.zeros(slope_start), covariances @ inverse_cholesky]

        def compute_losses(points: FloatArray) -> FloatArray:
            """Return the loss minus its minimum, whose rounding error would mask small changes."""
            return np.asarray(((points - optimum) ** 2).sum(axis=1))

        best_point, evaluation_count = self._refine_grid(
            compute_losses, len(optimum), 2 * _compute_response_scale(ols_fit)
        )
        slopes = inverse_cholesky @ best_point[slope_start:]
        intercept = moments.means[-1] + best_point[:slope_start] - slopes @ moments.means[:-1]
        return np.r_[intercept, slopes], evaluation_count

    def _resolve_bounds(self, labels: list[str]) -> FloatArray:
        """Return the `ranges` of `labels`, of shape (n_coefficients, 2), or raise `SettingError`."""
        ranges = self.ranges or {}
        for name in ranges:
            validate_choice("coefficient in ranges", name, labels)
        if missing_labels := [label for label in labels if label not in ranges]:
            raise SettingError(
                f"ranges has no bounds for {format_list(missing_labels)}. Give them for every "
                "coefficient."
            )
        return np.array([ranges[label] for label in labels], float)

    def _build_grid(self, bounds: FloatArray) -> FloatArray:
        """Return the evenly spaced points within `bounds`, of shape (n_points, n_coefficients)."""
        axes = [np.linspace(low, high, self.points) for low, high in bounds]
        return np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(axes))

    def _refine_grid(
        self,
        compute_losses: Callable[[FloatArray], FloatArray],
        dimension_count: int,
        radius: float,
    ) -> tuple[FloatArray, int]:
        """Minimize `compute_losses` on shrinking grids, the first within `radius` of the origin.

        Returns the best point and the number of points evaluated.
        """
        center, relative_radius, evaluation_count = np.zeros(dimension_count), 1.0, 0
        unit_grid = self._build_grid(np.tile([-1.0, 1.0], (dimension_count, 1)))
        unit_grid = np.vstack([center, unit_grid])  # first, so that the center wins a tie
        while relative_radius > _MIN_RELATIVE_RADIUS:
            candidates = center + unit_grid * (radius * relative_radius)
            center = candidates[compute_losses(candidates).argmin()]
            evaluation_count += len(unit_grid)
            # The new radius is one grid spacing. The minimum is within half of that of `center`.
            relative_radius *= 2 / (self.points - 1)
        return center, evaluation_count


def _compute_response_scale(ols_fit: LeastSquaresSolution) -> float:
    """Return the response's standard deviation (without an intercept, its RMS), or 1 if zero."""
    moments = ols_fit.moments
    return (
        float(np.sqrt(moments.total_cross(ols_fit.is_centered)[-1, -1] / moments.total_weight))
        or 1.0
    )


def _compute_mse(ols_fit: LeastSquaresSolution, points: FloatArray) -> FloatArray:
    """Return the mean squared error at each of `points`, of shape (n_points, n_coefficients)."""
    moments, slope_start = ols_fit.moments, int(ols_fit.is_centered)
    residual_coefficients = np.c_[-points[:, slope_start:], np.ones(len(points))]
    bias = residual_coefficients @ moments.means - points[:, :slope_start].sum(axis=1)
    variances = ((residual_coefficients @ moments.cross) * residual_coefficients).sum(
        axis=1
    ) / moments.total_weight
    return np.asarray(variances + bias**2)
