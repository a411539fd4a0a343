"""The `LWLR` solver: its settings, bandwidth selection and robustness iterations."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import comb
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from formulareg.errors import DataError, SettingError
from formulareg.estimation.solution import CVCurve
from formulareg.formula.terms import TermType
from formulareg.linalg.cholesky import ROUNDING_RTOL
from formulareg.messages import format_list, validate_choice
from formulareg.runtime.progress import track_progress
from formulareg.solvers.local.local_polynomial import LEVERAGE_ROW
from formulareg.solvers.local.smoother import argsort_points
from formulareg.solvers.local.solution import LocalSolution
from formulareg.solvers.settings import check_boolean, check_integer, check_number, setting
from formulareg.solvers.term_lookup import check_main_effects_only, find_term
from formulareg.type_aliases import FloatArray

if TYPE_CHECKING:
    from formulareg.design.term_columns import Term
    from formulareg.estimation.problem import Problem

MAX_LOCAL_COLUMNS = 120
_ROBUST_ITERATIONS = 3  # as in R's loess
_MAX_SPACING_BANDWIDTHS = 3.5  # the Gaussian kernel is 0.002 at this many bandwidths
_TIE_RTOL = 1e-9  # of the leave-one-out error
_MAX_SD_MULTIPLIER = 16.0  # widest bandwidth searched, in standard deviations; nearly a global fit
_MAX_SMALL_SAMPLE_ROWS = 2000  # larger samples get a coarser bandwidth search


@dataclass(frozen=True)
class LWLR:
    """Locally weighted polynomial regression: Gaussian kernel, loess or nearest neighbors.

    The prediction at x is the value at x of a polynomial fitted by weighted least squares. By
    default, row i has the kernel weight exp(-sum(((x_i - x) / bandwidth)^2) / 2), summed over the
    numeric predictors, and leave-one-out cross-validation selects the bandwidth. With `span` or
    `neighbors`, only the nearest rows have weight. Factors enter each local model additively, and
    do not affect the distance.
    """

    bandwidth: float | Mapping[str, float] | None = setting(
        None,
        "the Gaussian kernel's bandwidth, or TV:20,Radio:5; by default selected by "
        "leave-one-out error",
    )
    span: float | None = setting(
        None, "the proportion of the rows in each local fit, as in R's loess"
    )
    neighbors: int | None = setting(None, "the number of nearest neighbors in each local fit")
    kernel: str | None = setting(
        None, "the kernel: gaussian, or with span or neighbors, tricube or uniform"
    )
    degree: int = setting(1, "the degree of the local polynomial: 0, 1 or 2")
    robust: bool = setting(False, "whether to downweight outliers")

    accepted_terms: ClassVar[frozenset[TermType]] = frozenset()
    title: ClassVar[str] = "Locally Weighted"

    def __post_init__(self) -> None:
        specified_settings = [
            name for name in ("bandwidth", "span", "neighbors") if getattr(self, name) is not None
        ]
        if len(specified_settings) > 1:
            raise SettingError(
                f"{format_list(specified_settings)} are mutually exclusive. Give only one."
            )
        for value in (
            self.bandwidth.values()
            if isinstance(self.bandwidth, Mapping)
            else [self.bandwidth] * ("bandwidth" in specified_settings)
        ):
            check_number("bandwidth", value)
        if self.span is not None:
            check_number("span", self.span)
        if self.neighbors is not None:
            check_integer("neighbors", self.neighbors, 1)
        check_integer("degree", self.degree, 0, 2)
        check_boolean("robust", self.robust)
        if self.kernel is not None:
            validate_choice("kernel", self.kernel, ("gaussian", "tricube", "uniform"))
            if (self.kernel == "gaussian") != (self.span is None and self.neighbors is None):
                raise SettingError(
                    f"kernel={self.kernel!r} does not match the other settings. The gaussian "
                    "kernel takes bandwidth; tricube and uniform take span or neighbors."
                )

    def solve(self, problem: Problem) -> LocalSolution:
        """Return the local regression of `problem`, which stores all of its rows.

        With `robust`, rows are reweighted by the bisquare function of their residuals (Cleveland,
        1979). Raises `DataError` if there are fewer than two rows, and `SettingError` if the
        formula or the number of rows is incompatible with the settings.
        """
        terms, block = self._select_distance_terms(problem), problem.rows()
        if len(block) < 2:
            raise DataError("Local regression requires at least two rows.")
        distance_columns = np.array([term.columns.start for term in terms])
        order = argsort_points(block.values[distance_columns])
        labels = tuple(term.label for term in terms)
        values = block.values.take(order, axis=1)
        solution = LocalSolution(
            values=values,
            weights=block.w.take(order),
            robustness_weights=None,
            distance_columns=distance_columns,
            labels=labels,
            scales=np.ones(len(distance_columns)),
            degree=int(self.degree),
            kernel_name="gaussian",
            neighbor_count=0,
            radius_multiplier=1.0,
            notes=(
                "Local regression stores the training columns, so a saved model contains their "
                "values.",
            ),
        )
        is_gaussian = self.span is None and self.neighbors is None
        solution = (
            self._configure_gaussian_kernel(solution, problem)
            if is_gaussian
            else self._configure_neighbor_kernel(solution)
        )
        # Robustness weights computed from residuals at the level of rounding error are arbitrary.
        rounding_tolerance = 1e-9 * np.median(np.abs(block.y - np.median(block.y)))
        for _ in range(_ROBUST_ITERATIONS * self.robust):
            abs_residuals = np.abs(solution.compute_training_residuals())
            cutoff = 6 * np.median(abs_residuals)
            if cutoff <= max(1e-3 * abs_residuals.mean(), rounding_tolerance):
                stop_note = "Most residuals are zero, so the robust reweighting stopped early."
                solution = replace(solution, notes=(*solution.notes, stop_note))
                break
            # The lower bound keeps the fit defined at a point whose neighbors are all outliers.
            weights = np.maximum((1 - np.minimum(abs_residuals / cutoff, 1) ** 2) ** 2, 1e-14)
            solution = replace(solution, robustness_weights=weights)
        return replace(
            solution,
            facts={
                "Kernel": solution.kernel_name + ", robust" * self.robust,
                "Degree": solution.degree,
                **solution.facts,
            },
        )

    def _select_distance_terms(self, problem: Problem) -> list[Term]:
        """Return the numeric terms, after checking that the local model is within the limits."""
        check_main_effects_only(problem, "Local regression")
        if not (numeric_terms := [term for term in problem.terms if term.kind == "numeric"]):
            raise SettingError("Local regression requires at least one numeric predictor.")
        column_count = (
            comb(len(numeric_terms) + self.degree, self.degree) + problem.width - len(numeric_terms)
        )
        if column_count > MAX_LOCAL_COLUMNS:
            raise SettingError(
                f"Each local model would have {column_count:,} columns; "
                f"the limit is {MAX_LOCAL_COLUMNS}."
            )
        return numeric_terms

    def _configure_neighbor_kernel(self, solution: LocalSolution) -> LocalSolution:
        """Return `solution` with the kernel and axis scales that `span` or `neighbors` implies."""
        row_count, dimension_count = solution.values.shape[1], len(solution.distance_columns)
        if self.span is None:
            neighbor_count = int(self.neighbors or 0)
            radius_multiplier = 1.0
            scales = solution.scales
            summary_items: dict[str, float] = {}
            if neighbor_count > row_count:
                raise SettingError(
                    f"neighbors is {neighbor_count:,}, but there are only {row_count:,} rows. "
                    "Reduce neighbors."
                )
        else:
            neighbor_count = min(int(row_count * self.span + 1e-5), row_count)
            summary_items = {"Span": float(self.span)}
            if neighbor_count < 2:
                raise SettingError(
                    f"span={self.span:g} leaves fewer than two rows in each local fit. Increase "
                    "span."
                )
            # As in R's loess, scale each axis by its 10% trimmed standard deviation.
            trim_count = (
                int(np.ceil(0.1 * row_count)) if row_count > 3 and dimension_count > 1 else 0
            )
            kept = slice(trim_count, row_count - trim_count)
            trimmed_sds = np.sort(solution.values[solution.distance_columns])[:, kept].std(axis=1)
            scales = np.where(trimmed_sds > 0, trimmed_sds, _compute_axis_sds(solution))
            radius_multiplier = max(self.span, 1.0) ** 0.5 if self.kernel != "uniform" else 1.0
        kernel_name = self.kernel or "tricube"
        return replace(
            solution,
            scales=scales,
            kernel_name=kernel_name,
            neighbor_count=neighbor_count,
            radius_multiplier=radius_multiplier,
            facts=summary_items | {"Neighbors": neighbor_count},
        )

    def _configure_gaussian_kernel(
        self, solution: LocalSolution, problem: Problem
    ) -> LocalSolution:
        """Return `solution` with the specified bandwidths, or with cross-validated ones."""
        cv_curve = None
        if self.bandwidth is None:
            sds, min_bandwidths = _compute_axis_sds(solution), _compute_min_bandwidths(solution)
            cv_curve = _search_bandwidth(solution, sds, min_bandwidths)
            bandwidths = np.maximum(sds * cv_curve.values[cv_curve.selected_index], min_bandwidths)
            if len(sds) == 1:
                cv_curve = replace(cv_curve, setting="bandwidth", values=cv_curve.values * sds[0])
        elif isinstance(self.bandwidth, Mapping):
            specified_bandwidths = {
                getattr(find_term(problem, name, "bandwidth"), "label", ""): value
                for name, value in self.bandwidth.items()
            }
            if set(specified_bandwidths) != set(solution.labels):
                raise SettingError(
                    f"bandwidth must have a value for each of {format_list(solution.labels)}, and "
                    "no others."
                )
            bandwidths = np.array([specified_bandwidths[label] for label in solution.labels], float)
        else:
            bandwidths = np.full(len(solution.distance_columns), float(self.bandwidth))
        bandwidth_by_label = dict(zip(solution.labels, bandwidths.tolist(), strict=True))
        summary_items: dict[str, object] = {
            f"Bandwidth of {label}": axis_bandwidth
            for label, axis_bandwidth in bandwidth_by_label.items()
        }
        notes = solution.notes
        if cv_curve is not None:
            summary_items["Chosen by"] = "leave-one-out"
            if cv_curve.selected_index == 0:
                notes += (
                    "The largest candidate bandwidth was selected, so a global fit is adequate.",
                )
        # Clamp the largest ratio of standard deviation to scale to [1e-12, 1e100]. Outside that
        # range the weights no longer change, but the kernel sums would underflow or overflow.
        max_sd_ratio = float((_compute_axis_sds(solution) / bandwidths).max())
        scales = bandwidths * min(max(1.0, 1e-100 * max_sd_ratio), 1e12 * max_sd_ratio)
        return replace(
            solution,
            scales=scales,
            cv=cv_curve,
            facts=summary_items,
            notes=notes,
            bandwidths=bandwidths,
            tuned={"bandwidth": bandwidth_by_label},
        )


def _compute_axis_sds(solution: LocalSolution) -> FloatArray:
    """Return the standard deviation of each distance column, or 1 if it is constant."""
    columns = solution.values[solution.distance_columns]
    sds = columns.std(axis=1, ddof=1)
    return np.where(sds > ROUNDING_RTOL * np.abs(columns[:, 0]), sds, 1.0)


def _compute_min_bandwidths(solution: LocalSolution) -> FloatArray:
    """Return a lower bound on the bandwidth of each axis, of shape (n_axes,); 0 for a single axis.

    At this bandwidth, adjacent distinct values have almost no weight for each other. A smaller one
    would not fit a binary or count predictor better, and rounding error would dominate its slope.
    """
    if len(solution.distance_columns) == 1:
        return np.zeros(1)
    spacings_by_axis = (
        np.diff(np.unique(column)) for column in solution.values[solution.distance_columns]
    )
    return np.array(
        [
            np.median(spacings) / _MAX_SPACING_BANDWIDTHS if len(spacings) else 0.0
            for spacings in spacings_by_axis
        ]
    )


def _search_bandwidth(
    solution: LocalSolution, sds: FloatArray, min_bandwidths: FloatArray
) -> CVCurve:
    """Return the leave-one-out error as a function of the bandwidth, in multiples of `sds`.

    The search descends a geometric grid of multipliers, then refines the grid around the minimum.
    Large samples with several axes use approximate fits, which rank the bandwidths similarly.
    """
    row_count, loo_errors = solution.values.shape[1], {}
    # With one axis, exact fits take linear time and are as fast as the approximation.
    should_approximate = row_count > _MAX_SMALL_SAMPLE_ROWS and len(sds) > 1

    def evaluate_multiplier(multiplier: float) -> float:
        """Record the error in `loo_errors`, and return the effective degrees of freedom."""
        candidate = replace(solution, scales=np.maximum(sds * multiplier, min_bandwidths))
        smoother = candidate.smoother
        results = (
            smoother.approximate_training_fits()
            if should_approximate
            else smoother.fit_training_points()
        )
        loo_errors[multiplier] = candidate.compute_loo_error(results)
        advance(1)
        return float(results[LEVERAGE_ROW].sum())

    def find_best_multiplier() -> float:
        # With a discrete predictor the error is flat over a range of bandwidths. Taking the widest
        # keeps rounding error, and so the order of the rows, from deciding.
        max_error = np.nanmin([mse for mse, _ in loo_errors.values()]) * (1 + _TIE_RTOL)
        return max(multiplier for multiplier, (mse, _) in loo_errors.items() if mse <= max_error)

    with track_progress("Selecting the bandwidth", None) as advance:
        ratio = 2**0.5 if row_count <= _MAX_SMALL_SAMPLE_ROWS else 2.0
        multiplier, df, stall_count = 4.0, evaluate_multiplier(_MAX_SD_MULTIPLIER), 0
        while multiplier > 1e-7 and stall_count < 3:
            df, previous_df = evaluate_multiplier(multiplier), df
            # Stop if the fit nearly interpolates, or has a large df and is past the minimum error.
            if df > 0.8 * row_count or (
                df > max(0.002 * row_count, 100) and find_best_multiplier() > multiplier
            ):
                break
            # With tied predictor values, df stops growing before it approaches `row_count`.
            has_stalled = multiplier < 0.5 and abs(df - previous_df) < 1e-6
            stall_count = stall_count + 1 if has_stalled else 0
            multiplier /= ratio
        for _ in range(2 if row_count > _MAX_SMALL_SAMPLE_ROWS else 3):
            ratio, center = ratio**0.5, find_best_multiplier()
            for multiplier in (center * ratio, center / ratio) * (center < _MAX_SD_MULTIPLIER):
                evaluate_multiplier(multiplier)
    multipliers = np.array(sorted(loo_errors, reverse=True))
    mse, se = np.transpose([loo_errors[multiplier] for multiplier in multipliers]).copy()
    selected_index = int(np.argmax(multipliers == find_best_multiplier()))
    return CVCurve("bandwidth in SDs", multipliers, mse, se, selected_index)
