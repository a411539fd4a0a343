"""The hanging rootogram of a count model."""

from functools import partial

import numpy as np

from formulareg.data.columns import Batch
from formulareg.design.blocks import Block
from formulareg.errors import NotAvailableError
from formulareg.estimation.multi_equation.solution import MultiEquationSolution
from formulareg.estimation.solution import Solution
from formulareg.families.counts import Poisson
from formulareg.families.excess_zeros import ExcessZeroFamily
from formulareg.messages import format_count
from formulareg.model.fit import Fit
from formulareg.model.row_mapping import map_new_rows, reduce_training_rows
from formulareg.reporting.render.charts import Chart, Histogram, Layer, Line, Points, Rule
from formulareg.type_aliases import FloatArray

_MAX_BINS = 60


def has_count_distribution(fit: Fit) -> bool:
    """Return whether `fit` gives each count a probability that involves no random effects."""
    is_count = isinstance(fit.family, Poisson | ExcessZeroFamily) and fit.family.has_likelihood
    return is_count and not fit.model_spec.random_groups


def build_rootogram_chart(fit: Fit) -> Chart:
    """Plot the square roots of the observed frequencies, hanging from those of the expected ones.

    A bar that ends below zero is a count that the model predicts too rarely. The frequencies are
    weighted. Raise `NotAvailableError` if a response is not an integer.
    """
    edges = _choose_bin_edges(fit)
    observed, expected, (total_weight, fractional_count) = reduce_training_rows(
        fit, "This plot", partial(_sum_frequencies, fit.solution, edges)
    )
    if fractional_count:
        raise NotAvailableError(
            f"The rootogram plot needs counts, but {fit.response_label} is not an integer in "
            f"{format_count(int(fractional_count), 'row')}."
        )
    observed_roots, expected_roots = np.sqrt([observed, expected.clip(0)])
    centers = (edges[:-1] + edges[1:] - 1) / 2
    layers: list[Layer] = [
        Histogram(edges - 0.5, observed_roots, expected_roots - observed_roots),
        Line(centers, expected_roots, 3, "Expected"),
        Points(centers, expected_roots, 3),
        Rule("y", 0),
    ]
    notes = ["A bar that ends below 0 is a count that occurs more often than the model expects."]
    if (omitted_proportion := 1 - observed.sum() / total_weight) > 1e-9:
        notes.append(f"The range excludes {100 * omitted_proportion:.2g}% of the observations.")
    y_label = "Square root of the frequency"
    return Chart("Hanging rootogram", fit.response_label, y_label, layers, notes=notes)


def _choose_bin_edges(fit: Fit) -> FloatArray:
    """Return integer edges of bins [lower, upper) that cover all but the largest counts.

    Each count has its own bin if that covers 90% of the rows. Zero always has its own.
    """
    sample = fit.statistics.plot_sample
    counts = map_new_rows(fit, sample, lambda block: block.response, with_response=True)[0]
    lower, bulk, tail, maximum = np.nanquantile(counts, [0, 0.9, 0.995, 1], method="higher") // 1
    lower = 0 if lower <= tail / 4 else lower
    upper = maximum if maximum - lower < _MAX_BINS / 3 else tail
    if bulk - lower < _MAX_BINS:
        return np.arange(lower, min(upper, lower + _MAX_BINS - 1) + 2.0)
    width = np.ceil((upper - lower) / _MAX_BINS)
    return np.append(lower, np.arange(lower + (width if lower else 1), upper + width + 1, width))


def _sum_frequencies(
    solution: Solution, edges: FloatArray, block: Block, batch: Batch
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the observed and expected frequencies, then (total weight, non-integer row count)."""
    y, weights, family = block.response.copy(), block.w, solution.family
    means = count_means = family.compute_mean(block.add_offset(solution.predict(block)))
    count_weights = weights
    if isinstance(solution, MultiEquationSolution):
        assert isinstance(family, ExcessZeroFamily)
        family = family.build_count_family(solution.constants)
        count_means = family.compute_mean(solution.evaluate_equations(block)[0])
        # Either model multiplies the probability of every positive count, and so the mean, by one
        # factor. The remaining probability is at zero.
        count_weights = weights * means / count_means
    blocks = [Block(np.full((1, 1), edge)) for edge in edges]
    if edges[-1] - edges[0] < len(edges):  # The mass function is much faster than the CDF.
        log_masses = (family.compute_row_log_likelihoods(b, count_means, 1.0) for b in blocks[:-1])
        expected = np.array([count_weights @ np.exp(values) for values in log_masses])
    else:
        cdfs = (family.compute_cdf_bounds(edge, count_means, 1.0)[0] for edge in blocks)
        expected = np.diff([count_weights @ values for values in cdfs])
    if edges[0] == 0:
        expected[0] += np.sum(weights - count_weights)
    observed = np.histogram(y, edges - 0.5, weights=weights)[0]
    return observed, expected, np.array([weights.sum(), np.count_nonzero(y % 1)])
