"""Local regression on enough rows to use linear-time summation, against direct fits."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close

import formulareg as fr

pytestmark = pytest.mark.filterwarnings("ignore::formulareg.FormulaRegWarning")

DISTRIBUTIONS = {
    "uniform": lambda rng, size: rng.uniform(0, 4, size),
    "skewed": lambda rng, size: rng.lognormal(size=size),
    "heavy_tailed": lambda rng, size: rng.standard_cauchy(size),
    "clustered": lambda rng, size: rng.choice([0, 1, 30], size) + rng.normal(0, 0.2, size),
    "outlier": lambda rng, size: rng.normal(size=size) + 1e4 * (rng.random(size) < 1e-3),
    "tied": lambda rng, size: rng.integers(0, 200, size) / 40,
    "offset": lambda rng, size: 1.7e9 + rng.integers(0, 4000, size) / 1024,
}


def make_local_data(distribution, row_count, dimension_count, seed):
    rng = np.random.default_rng(seed)
    x = DISTRIBUTIONS[distribution](rng, (row_count, dimension_count))
    return (
        pd.DataFrame(x)
        .add_prefix("x")
        .assign(
            y=np.sin(2 * x).sum(axis=1) + rng.normal(size=row_count) / 2,
            w=rng.uniform(0.2, 5, row_count),
            g=rng.random(row_count) < 0.4,
        )
    )


def make_gaussian_kernel(bandwidth):
    """Return a function from offsets to Gaussian weights, scaled so that the largest is 1."""

    def compute_weights(offsets):
        squared_distances = (offsets**2).sum(axis=1) / bandwidth**2
        return np.exp((squared_distances.min() - squared_distances) / 2)

    return compute_weights


def make_tricube_kernel(span):
    """Return a function from one-dimensional offsets to the tricube weights of loess at `span`."""

    def compute_weights(offsets):
        distances = np.abs(offsets[:, 0])
        radius = np.sort(distances)[int(min(span, 1) * len(offsets)) - 1] * max(span, 1) ** 0.5
        return np.maximum(1 - (distances / radius) ** 3, 0) ** 3

    return compute_weights


def compute_direct_smoother(data, query, predictors, factors, degree, kernel):
    """Return the matrix that maps the response to the local coefficients at `query`.

    Its shape is (n_coefficients, n_rows), and row 0 gives the prediction. Return None if the
    local design is too ill-conditioned to serve as a reference.
    """
    offsets = data[predictors].to_numpy() - query[predictors].to_numpy(float)
    columns = [np.ones(len(data)), *(offsets.T if degree else [])]
    if degree == 2:
        columns += [
            offsets[:, i] * offsets[:, j] for i in range(len(predictors)) for j in range(i + 1)
        ]
    columns += [data[name].to_numpy(float) - query[name] for name in factors]
    sqrt_weights = np.sqrt(kernel(offsets) * data.w.to_numpy())
    design = np.transpose(columns) * sqrt_weights[:, None]
    column_norms = np.linalg.norm(design, axis=0) + 1e-300
    if np.linalg.cond(design / column_norms) > 3e3:
        return None
    return np.linalg.pinv(design / column_norms) / column_norms[:, None] * sqrt_weights


def assert_predictions_match_direct_fit(data, factors, degree, kernel, **options):
    """Assert that predictions and interval widths match `compute_direct_smoother`.

    The queries include training rows and extrapolated points. Widths are compared up to a common
    factor, the residual scale times the t quantile.
    """
    predictors = list(data.filter(like="x"))
    fit = fr.lwlr(
        f"y ~ {' + '.join(predictors + factors)}", data, degree=degree, weights="w", **options
    )
    new_data = data.copy()
    new_data.loc[::2, predictors] += (data[predictors] - data[predictors].median()) / 4
    predictions = fit.predict(new_data, interval="confidence")
    ratios = []
    for row_index in [*range(7), new_data.x0.idxmin(), new_data.x0.idxmax()]:
        smoother = compute_direct_smoother(
            data, new_data.loc[row_index], predictors, factors, degree, kernel
        )
        # With factors, skip the extreme queries, where the solver drops rows of negligible weight.
        if smoother is not None and not (factors and row_index > 6):
            assert_close(predictions["fit"][row_index], smoother[0] @ data.y, 1e-8, 1e-8)
            half_width = predictions["upper"][row_index] - predictions["fit"][row_index]
            ratios.append(half_width / np.sqrt(smoother[0] ** 2 @ (1 / data.w)))
    assert_close(ratios, ratios[:1] * len(ratios), 1e-6)


distributions = st.sampled_from(list(DISTRIBUTIONS))
degrees = st.integers(0, 2)
seeds = st.integers(0, 99)
factor_lists = st.sampled_from([[], [], ["g"]])


@settings(max_examples=40)
@given(distributions, st.sampled_from([0.125, 0.25, 0.75, 1, 2]), degrees, factor_lists, seeds)
@pytest.mark.slow
def test_span_fit_matches_direct_fit(distribution, span, degree, factors, seed):
    assert_predictions_match_direct_fit(
        make_local_data(distribution, 4000, 1, seed),
        factors,
        degree,
        make_tricube_kernel(span),
        span=span,
    )


@settings(max_examples=15)
@given(distributions, st.floats(0.2, 20), degrees, factor_lists, seeds)
@pytest.mark.slow
def test_two_dimensional_gaussian_kernel_matches_direct_fit(
    distribution, bandwidth, degree, factors, seed
):
    data = make_local_data(distribution, 5000, 2, seed)
    assert_predictions_match_direct_fit(
        data, factors, degree, make_gaussian_kernel(bandwidth), bandwidth=bandwidth
    )


@pytest.mark.parametrize(
    ("row_count", "predictors", "kernel", "options"),
    [
        (4000, ["x0"], make_tricube_kernel(0.5), {"span": 0.5}),
        (5000, ["x0", "x1"], make_gaussian_kernel(0.5), {"bandwidth": 0.5}),
        (20_000, ["x0", "x1", "x2"], make_gaussian_kernel(1), {"bandwidth": 1}),
    ],
)
def test_local_coefficients_match_direct_fit(row_count, predictors, kernel, options):
    data = make_local_data("uniform", row_count, len(predictors), 0)
    coefficients = fr.lwlr("y ~ . - w - g", data, weights="w", **options).local_coefficients(data)
    for row_index in range(5):
        expected = (
            compute_direct_smoother(data, data.loc[row_index], predictors, [], 1, kernel) @ data.y
        )
        assert_close(coefficients.loc[row_index, predictors], expected[1:], 1e-8, 1e-8)
        assert_close(
            coefficients.loc[row_index] @ [1, *data.loc[row_index, predictors]],
            expected[0],
            1e-8,
            1e-8,
        )


def test_effective_df_with_span_equals_smoother_trace():
    data = make_local_data("skewed", 600, 1, 0)
    leverages = [
        compute_direct_smoother(data, data.loc[i], ["x0"], [], 1, make_tricube_kernel(0.75))[0, i]
        for i in range(600)
    ]
    assert_close(fr.lwlr("y ~ x0", data, span=0.75, weights="w").effective_df, sum(leverages), 1e-8)


def test_span_covering_only_tied_rows_fits_level_means():
    rng = np.random.default_rng(0)
    x = np.where(rng.random(2000) < 0.8, 0, rng.lognormal(size=2000))
    data = pd.DataFrame({"x": x, "g": rng.integers(0, 10, 2000), "y": rng.normal(size=2000)})
    fitted_values = fr.lwlr("y ~ x + C(g)", data, span=0.5).fittedvalues
    assert_close(fitted_values[x == 0], data[x == 0].groupby("g").y.transform("mean"), 1e-8)


def test_predictions_are_independent_of_previous_calls():
    data = make_local_data("uniform", 300, 2, 0)
    fit, shifted_data = fr.lwlr("y ~ x0 + x1", data, bandwidth=0.5), data.assign(x0=data.x0 + 0.1)
    for new_data in (data, shifted_data, data[::-1], data):
        for interval in (None, "confidence", None):
            refit = fr.lwlr("y ~ x0 + x1", data, bandwidth=0.5)
            assert_close(
                fit.predict(new_data, interval=interval), refit.predict(new_data, interval=interval)
            )


@settings(max_examples=6)
@given(st.sampled_from(["uniform", "clustered", "tied", "offset"]), st.integers(2, 3), seeds)
def test_approximate_bandwidth_search_minimizes_exact_loo_mse(distribution, dimension_count, seed):
    data = make_local_data(distribution, 2500, dimension_count, seed)
    fit = fr.lwlr("y ~ . - w", data, weights="w")
    assert_close(fit.cv["mse"].min(), fit.loo_mse, 0.02)
    for ratio in (0.7, 1.4):
        scaled_bandwidths = {name: bandwidth * ratio for name, bandwidth in fit.bandwidth.items()}
        assert (
            fit.loo_mse
            < 1.005 * fr.lwlr("y ~ . - w", data, weights="w", bandwidth=scaled_bandwidths).loo_mse
        )


@pytest.mark.parametrize("distribution", ["skewed", "tied"])
def test_approximate_bandwidth_search_is_invariant_to_row_order_and_coding(distribution):
    data = make_local_data(distribution, 2500, 2, 0)
    fit = fr.lwlr("y ~ x0 + x1 + g", data)
    recoded_fit = fr.lwlr("y ~ x0 + x1 + C(g, sum)", data.sample(frac=1, random_state=0))
    assert_close(recoded_fit.cv, fit.cv, 1e-6)
    assert_close(recoded_fit.fittedvalues.sort_index(), fit.fittedvalues, 1e-8, 1e-8)


def test_bandwidth_search_applies_lower_bound_for_binary_predictor():
    rng = np.random.default_rng(0)
    x, flag = rng.uniform(0, 10, 3000), rng.integers(0, 2, 3000)
    data = pd.DataFrame({"x": x, "flag": flag, "y": rng.normal(np.sin(3 * x) + 2 * flag, 0.1)})
    fit = fr.lwlr("y ~ x + flag", data)
    assert fit.bandwidth["x"] < 0.1
    assert fit.bandwidth["flag"] == pytest.approx(1 / 3.5)
    assert fit.loo_mse < 0.0125  # the noise variance is 0.01
