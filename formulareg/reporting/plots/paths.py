"""Charts of coefficient paths, cross-validation curves and loss surfaces."""

from __future__ import annotations

import numpy as np

from formulareg.design.blocks import Block
from formulareg.errors import NotAvailableError, SettingError
from formulareg.messages import validate_choice
from formulareg.model.fit import Fit
from formulareg.model.row_mapping import map_new_rows
from formulareg.reporting.plots.scatter_helpers import build_truncation_notes, sample_plot_rows
from formulareg.reporting.render.charts import (
    Chart,
    Layer,
    Line,
    Points,
    Rule,
    Surface,
)
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray

_MAX_LABELED_LINES = 10
_MAX_LINES = 150


def _should_use_log_scale(values: Array) -> bool:
    return values.dtype.kind == "f" and values.min() > 0 and values.max() > 20 * values.min()


def build_path_chart(fit: Fit) -> Chart:
    """Plot the standardized slopes against the setting that indexes the coefficient path.

    The largest slopes are labeled, as ranked at the cross-validated value if there is one, and
    otherwise at the end of the path.
    """
    path = fit.linear_solution.path
    assert path is not None
    standardized_slopes = (
        path.slopes * fit.statistics.sds[path.column_indices] / (fit.statistics.sds[-1] or 1.0)
    )
    magnitudes = np.abs(
        standardized_slopes[-1 if fit.solution.cv is None else fit.solution.cv.selected_index]
    )
    order = np.lexsort([-np.abs(standardized_slopes[-1]), -magnitudes])[:_MAX_LINES]
    labeled_count = min(np.count_nonzero(magnitudes) or len(magnitudes), _MAX_LABELED_LINES)
    step_indices = np.unique(np.linspace(0, len(standardized_slopes) - 1, 1000).astype(int))
    layers: list[Layer] = [
        Line(
            path.values[step_indices],
            standardized_slopes[step_indices, j],
            rank,
            fit.model_spec.labels[path.column_indices[j]],
        )
        if rank < labeled_count
        else Line(
            path.values[step_indices],
            standardized_slopes[step_indices, j],
            7,
            dashed=True,
        )
        for rank, j in reversed(list(enumerate(order)))
    ]
    if (tuned_value := next(iter(fit.solution.tuned.values()), None)) and fit.solution.cv:
        layers.append(Rule("x", tuned_value, f"Selected {path.setting}: {tuned_value:.4g}"))
    log_x = _should_use_log_scale(path.values)
    notes = build_truncation_notes(len(order), len(path.column_indices), "coefficients", "largest")
    if labeled_count < len(order):
        notes.append("The labeled coefficients are the largest in the selected model.")
    return Chart(
        "Coefficient path",
        path.setting,
        "Standardized coefficient",
        layers,
        log_x,
        labels_at_ends=True,
        is_reversed=path.values[0] > path.values[-1],
        notes=notes,
    )


def build_cv_chart(fit: Fit) -> Chart:
    """Plot the cross-validated error with standard errors, and its minimum and one-SE values."""
    cv_curve = fit.solution.cv
    assert cv_curve is not None
    grid_indices = np.unique(np.linspace(0, len(cv_curve.values) - 1, 120).astype(int))
    min_error_value = cv_curve.values[np.argmin(cv_curve.mse)]
    one_se_value = cv_curve.values[cv_curve.find_one_se_index()]
    layers: list[Layer] = [
        Points(
            cv_curve.values[grid_indices],
            cv_curve.mse[grid_indices],
            errors=cv_curve.se[grid_indices],
        ),
        Rule("x", min_error_value, f"{cv_curve.setting} of minimum error: {min_error_value:.4g}"),
        Rule("x", one_se_value, f"One-standard-error rule: {one_se_value:.4g}"),
    ]
    metric_label = fit.loss_labels.mean_label
    log_x = _should_use_log_scale(cv_curve.values)
    is_decreasing = cv_curve.values[0] > cv_curve.values[-1]
    return Chart(
        "Cross-validation", cv_curve.setting, metric_label, layers, log_x, is_reversed=is_decreasing
    )


def build_loss_chart(fit: Fit, x: str | list[str] | tuple[str, ...] | None, y: str | None) -> Chart:
    """Plot the training loss as a curve over one coefficient or a surface over two.

    `x` and `y` are coefficient labels, or `x` is a list of them; more than two raise
    `SettingError`. Other slopes stay at their estimates. Unless it is plotted, the intercept moves
    so that the mean prediction stays constant. The iterates of a descent solver are overlaid.
    """
    solution, coefficients = fit.linear_solution, fit.coefficients
    estimable_labels = [
        label
        for label, value in zip(fit.coefficient_labels, coefficients, strict=True)
        if not np.isnan(value)
    ]
    names = (
        list(x) if isinstance(x, list | tuple) else [name for name in (x, y) if name is not None]
    )
    if len(names) > 2 or (isinstance(x, list | tuple) and y is not None):
        raise SettingError(f"The loss plot takes 1 or 2 coefficients, but got x={x!r} and y={y!r}.")
    names = names or (
        estimable_labels[1:3]
        if fit.model_spec.intercept and len(estimable_labels) > 2
        else estimable_labels[:2]
    )
    if not names:
        raise NotAvailableError("The loss plot needs a coefficient, but the model has none.")
    for name in names:
        validate_choice("coefficient", name, estimable_labels)
    coefficient_indices = np.array([fit.coefficient_labels.index(name) for name in names])
    # One indicator column per plotted coefficient. Row 0 is the intercept, even if there is none.
    selection_matrix = np.zeros((fit.model_spec.column_count + 1, len(coefficient_indices)))
    selection_matrix[
        coefficient_indices + 1 - fit.model_spec.intercept, np.arange(len(coefficient_indices))
    ] = 1

    def compute_columns_and_residuals(block: Block) -> FloatArray:
        columns = solution.multiply_columns(block, selection_matrix[1:]) + selection_matrix[0]
        return np.vstack([columns.T, solution.compute_residuals(block), block.w])

    rows = fit.statistics.plot_sample if solution.loss == "squared" else sample_plot_rows(fit)
    outputs = map_new_rows(
        fit,
        rows,
        compute_columns_and_residuals,
        len(coefficient_indices) + 2,
        with_response=True,
        weights=fit.options.weights,
    )
    columns, residuals, weights = outputs[:-2], outputs[-2], outputs[-1] / outputs[-1].sum()
    if fit.model_spec.intercept and not selection_matrix[0].any():
        columns = columns - (columns @ weights)[:, None]
    center = coefficients[coefficient_indices]
    trajectory = _compute_descent_trajectory(fit, selection_matrix)
    # The displacement of each coefficient that would double the MSE of a least-squares fit.
    half_ranges = np.sqrt(residuals**2 @ weights / np.maximum(columns**2 @ weights, 1e-300))
    half_ranges = np.maximum.reduce(
        [
            2 * half_ranges,
            0.5 * np.abs(center),
            1.15 * np.abs(trajectory - center).max(axis=0, initial=0),
        ]
    )
    grids = center[:, None] + half_ranges[:, None] * np.linspace(-1, 1, 61)

    def evaluate_loss(points: FloatArray) -> FloatArray:
        return _compute_losses(
            solution.loss, np.vstack([columns, residuals]), weights, center - points
        )

    label = {"squared": "Mean squared error", "largest": "Maximum absolute error"}.get(
        str(solution.loss), "Mean check loss"
    )
    if len(coefficient_indices) == 1:
        layers: list[Layer] = [
            Line(grids[0], evaluate_loss(grids.T), 0),
            Points(center, evaluate_loss(center[None]), 3, names=["Estimate"]),
        ]
        layers[1:1] = (
            [Line(trajectory[:, 0], evaluate_loss(trajectory), 1, "Gradient descent", dashed=True)]
            if len(trajectory)
            else []
        )
        return Chart("Loss function", names[0], label, layers)
    grid_points = np.stack(np.meshgrid(*grids), axis=-1).reshape(-1, 2)
    loss_values = evaluate_loss(grid_points).reshape(61, 61)
    layers = [
        Surface(grids[0], grids[1], loss_values, label),
        Points(center[:1], center[1:], 3, names=["Estimate"]),
    ]
    layers[1:1] = (
        [Line(trajectory[:, 0], trajectory[:, 1], 1, "Gradient descent")] if len(trajectory) else []
    )
    return Chart("Loss function", names[0], names[1], layers)


def _compute_descent_trajectory(fit: Fit, selection_matrix: FloatArray) -> FloatArray:
    """Return the plotted coefficients at each iteration, of shape (n_iterations, n_plotted).

    There are no rows unless the solver recorded a path with losses.
    """
    path = fit.linear_solution.path
    if path is None or path.losses is None:
        return np.zeros((0, selection_matrix.shape[1]))
    return np.asarray(
        np.outer(path.intercepts, selection_matrix[0])
        + path.slopes @ selection_matrix[path.column_indices + 1]
    )


def _compute_losses(
    loss: str | float,
    columns_and_residuals: FloatArray,
    weights: FloatArray,
    displacements: FloatArray,
) -> FloatArray:
    """Return the loss at each displacement from the estimates, of shape (n_points,).

    Parameters
    ----------
    loss : str or float
        "squared", "largest", or the quantile of a check loss.
    columns_and_residuals : ndarray of shape (n_plotted + 1, n_rows)
        The design columns of the plotted coefficients, then the residuals at the estimates.
    weights : ndarray of shape (n_rows,)
        Row weights that sum to 1.
    displacements : ndarray of shape (n_points, n_plotted)
        The estimates minus the coefficient values at each point.
    """
    combinations = np.c_[displacements, np.ones(len(displacements))]
    if loss == "squared":
        gram = (columns_and_residuals * weights) @ columns_and_residuals.T
        return np.asarray(((combinations @ gram) * combinations).sum(axis=1))
    residual_vectors = (combination @ columns_and_residuals for combination in combinations)
    if isinstance(loss, str):
        return np.array([np.abs(residuals).max() for residuals in residual_vectors])
    return np.array(
        [(residuals * (loss - (residuals < 0))) @ weights for residuals in residual_vectors]
    )
