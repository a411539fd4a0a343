"""CR2 and the wild cluster bootstrap agree with R and with their definitions on dense matrices."""

import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.datasets import grunfeld
from support import assert_close, write_parquet_parts

import formulareg as fr

CR2 = {"cov_type": "CR2", "cluster": "firm"}
# `unit` is nested in the clusters, and `year` and `item` are crossed with them.
FIXED_EFFECTS = [[], ["firm"], ["year"], ["unit", "year"], ["firm", "unit"], ["item"]]


def make_clustered_data(cluster_count=7, row_count=240, seed=0):
    rng = np.random.default_rng(seed)
    sizes = np.linspace(1, 4, cluster_count)
    firm = rng.choice(cluster_count, row_count, p=sizes / sizes.sum())
    x, noise = rng.normal(size=(2, row_count)) + rng.normal(size=(2, cluster_count))[:, firm]
    return pd.DataFrame(
        {
            "y": 0.2 * x + noise,
            "x": x,
            "z": rng.exponential(size=row_count),
            "h": rng.choice(list("abc"), row_count),
            "w": rng.uniform(0.2, 5, row_count),
            "count": rng.integers(1, 4, row_count),
            "firm": firm,
            "unit": 6 * firm + rng.integers(6, size=row_count),
            "year": rng.integers(5, size=row_count),
            "item": rng.permutation(row_count) % 40,
        }
    )


def build_design(data, factors=()):
    """Return the columns 1, x, z, h[T.b] and h[T.c], and then every dummy variable of `factors`."""
    dummies = [pd.get_dummies(data[name]) for name in factors]
    columns = [np.ones(len(data)), data.x, data.z, data.h == "b", data.h == "c", *dummies]
    return np.column_stack(columns).astype(float)


def format_formula(factors, is_absorbed=True, response="y"):
    if is_absorbed and factors:
        return f"{response} ~ x + z + h | {' + '.join(factors)}"
    return " + ".join([f"{response} ~ x + z + h", *(f"C({name})" for name in factors)])


def run_dense_htz_test(design, y, weights, clusters, contrasts):
    """Return CR2, the F statistic and its denominator df, as in Pustejovsky and Tipton (2018)."""
    roots = np.sqrt(weights)
    estimator = np.linalg.pinv(design * roots[:, None], rtol=1e-11) * roots
    annihilator = np.eye(len(y)) - design @ estimator
    maps = []
    for cluster in np.unique(clusters):
        rows = annihilator[clusters == cluster]
        # The pseudoinverse square root of rows @ rows.T, times the rows.
        left, singular_values, right = np.linalg.svd(rows, full_matrices=False)
        adjusted_rows = left * (singular_values > 1e-7) @ right
        maps.append(contrasts @ estimator[:, clusters == cluster] @ adjusted_rows)
    maps, q = np.array(maps), len(contrasts)
    covariance = (maps @ y).T @ (maps @ y)
    maps = np.linalg.inv(np.linalg.cholesky((maps @ maps.mT).sum(axis=0))) @ maps
    products = np.einsum("gsn,htn->ghst", maps, maps, optimize=True)
    variance = np.einsum("ghst,ghts", products, products) + (np.linalg.trace(products) ** 2).sum()
    eta, estimates = q * (q + 1) / variance, contrasts @ estimator @ y
    chi2 = estimates @ np.linalg.solve(covariance, estimates)
    return covariance, chi2 * (eta - q + 1) / (eta * q), eta - q + 1


def compute_dense_errors(design, y, weights, clusters, contrasts):
    """Return the standard error and the degrees of freedom of each of `contrasts`."""
    tests = [run_dense_htz_test(design, y, weights, clusters, row[None]) for row in contrasts]
    return np.array([[covariance.item() ** 0.5, df] for covariance, _, df in tests])


def test_cr2_matches_estimatr_on_grunfeld():
    # From lm_robust in estimatr.
    table = fr.ols("invest ~ value + capital", grunfeld.load_pandas().data, **CR2).coef_table()
    assert_close(table["se"], [22.868824908947, 0.0166669574213348, 0.110706553287385])
    assert_close(table["df"], [7.22144500523517, 2.35348435421615, 2.8898715416418])


@pytest.mark.parametrize("factors", FIXED_EFFECTS, ids="+".join)
@pytest.mark.parametrize("weights", [None, "w"])
def test_cr2_with_fixed_effects_or_dummies_matches_its_definition(factors, weights):
    data = make_clustered_data()
    design = build_design(data, factors)
    arguments = design, data.y.to_numpy(), data.w.to_numpy() ** bool(weights), data.firm
    contrasts = np.eye(design.shape[1])
    expected_errors = compute_dense_errors(*arguments, contrasts[1:3])
    _, statistic, df = run_dense_htz_test(*arguments, contrasts[3:5])
    for is_absorbed in (True, False):
        fit = fr.ols(format_formula(factors, is_absorbed), data, weights=weights, **CR2)
        assert_close(fit.coef_table().loc[["x", "z"], ["se", "df"]], expected_errors, 1e-7)
        expected = [statistic, df, stats.f.sf(statistic, 2, df)]
        assert_close(fit.test("h")[["F", "df_resid", "pvalue"]], expected, 1e-7)
        assert_close(fit.anova(2).loc["h", ["F", "df_denom", "pvalue"]], expected, 1e-7)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("scale", [1, 3000], ids=["balanced", "dominant cluster"])
def test_cr2_with_many_clusters_matches_its_definition(weights, scale):
    data = make_clustered_data(cluster_count=90)
    data.loc[data.firm == 89, "x"] *= scale
    arguments = build_design(data), data.y.to_numpy(), data.w.to_numpy() ** bool(weights), data.firm
    fit = fr.ols(format_formula([]), data, weights=weights, **CR2)
    table = fit.coef_table().loc[["Intercept", "x", "z"], ["se", "df"]]
    assert_close(table, compute_dense_errors(*arguments, np.eye(5)[:3]), 1e-6)
    _, statistic, df = run_dense_htz_test(*arguments, np.eye(5)[1:])
    assert_close([fit.fvalue, fit.f_pvalue], [statistic, stats.f.sf(statistic, 4, df)], 1e-5)


@pytest.mark.parametrize(
    ("factors", "is_absorbed"), [([], False), (["item"], False), (["item"], True)]
)
def test_cr2_effects_and_predictions_have_separate_df(factors, is_absorbed):
    data = make_clustered_data()
    design = build_design(data, factors)
    fit = fr.ols(format_formula(factors, is_absorbed), data, **CR2)

    def assert_half_width(actual, contrast):
        arguments = design, data.y.to_numpy(), np.ones(len(data)), data.firm, contrast[None]
        se, df = compute_dense_errors(*arguments)[0]
        assert_close(actual.iloc[0] / 2, se * stats.t.isf(0.025, df), 1e-7)

    identity, mean_row = np.eye(design.shape[1]), design.mean(axis=0)
    mean_row[3:5] = 0
    for table, contrast in [
        (fit.slopes("x"), identity[1]),
        (fit.means("h"), mean_row),
        (fit.pairs("h", adjust="none"), identity[3]),
    ]:
        assert_half_width(table["upper"] - table["lower"], contrast)
    if not is_absorbed:
        table = fit.predict(data[:1], interval="confidence")
        assert_half_width(table["upper"] - table["lower"], design[0])


@pytest.mark.parametrize("factors", [[], ["unit", "year"]], ids="+".join)
def test_cr2_of_a_glm_is_that_of_its_scaled_linearization(factors):
    data = make_clustered_data()
    data["visits"] = np.random.default_rng(0).poisson(np.exp(1 + 0.3 * data.y)) * (data.unit != 40)
    fit = fr.glm(format_formula(factors, response="visits"), data, family="poisson", **CR2)
    dummy_fit = fr.glm(format_formula(factors, False, "visits"), data, family="poisson")
    means = dummy_fit.fittedvalues.to_numpy()
    data, means = data[means > 0], means[means > 0]
    design = build_design(data, factors) * np.sqrt(means)[:, None]
    residuals = (data.visits.to_numpy() - means) / np.sqrt(means)
    contrasts = np.eye(design.shape[1])[1:3]
    expected = compute_dense_errors(design, residuals, np.ones(len(data)), data.firm, contrasts)
    table = fit.coef_table().loc[["x", "z"]]
    assert_close(table[["se", "df"]], expected, 1e-6)
    assert_close(table["pvalue"], 2 * stats.t.sf(abs(table["t"]), expected[:, 1]), 1e-5)
    assert_close(fit.anova(2).loc[["x", "z"], "pvalue"], table["pvalue"], 1e-7)


def test_cr2_is_unchanged_by_frequency_weights_streaming_and_saving(tmp_path):
    data, formula = make_clustered_data(), format_formula(["unit", "year"])
    expected = fr.ols(formula, data.loc[data.index.repeat(data["count"])], weights="w", **CR2)
    fit = fr.ols(
        formula, write_parquet_parts(data, tmp_path), weights="w", freq_weights="count", **CR2
    )
    fit.save(tmp_path / "model.json")
    for actual in (fit, fr.load(tmp_path / "model.json")):
        assert_close(actual.coef_table(), expected.coef_table(), 1e-7)
        assert_close(actual.test("x = z, h[T.b] = 0"), expected.test("x = z, h[T.b] = 0"), 1e-7)


def test_nested_models_are_compared_by_the_htz_test():
    data = make_clustered_data()
    fit = fr.ols(format_formula([]), data, **CR2)
    table = fr.anova(fr.ols("y ~ x + z", data, **CR2), fit)
    expected = fit.test("h")[["F", "df_resid", "pvalue"]]
    assert_close(table[["F", "df_denom", "pvalue"]].iloc[1], expected)


@pytest.mark.parametrize("method", ["to_statsmodels", "get_prediction"])
def test_statsmodels_interfaces_reject_cr2(method):
    with pytest.raises(fr.NotAvailableError, match="same degrees of freedom"):
        getattr(fr.ols("y ~ x", make_clustered_data(), **CR2), method)()


def test_cr2_of_a_treatment_in_one_cluster_is_nan():
    fit = fr.ols("y ~ x + I(firm == 3)", make_clustered_data(), **CR2)
    assert fit.coef_table()[["se", "df"]].isna().sum().tolist() == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("cluster_count", [5, 50_000])
def test_cr2_memory_is_linear_in_the_rows(cluster_count):
    data = make_clustered_data(cluster_count, 200_000)
    tracemalloc.start()
    fr.ols("y ~ x + z | firm + year", data, **CR2).summary()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1000 * len(data)


def compute_refitted_pvalue(data, design, weights, restrictions, null_values, weight_values):
    """Return the wild bootstrap p-value, by refitting for every combination of `weight_values`."""
    design, y = design * np.sqrt(weights)[:, None], data.y.to_numpy() * np.sqrt(weights)
    estimator = np.linalg.pinv(design, rtol=1e-11)
    loadings, indicators = restrictions @ estimator, pd.get_dummies(data.firm).to_numpy(float)
    fitted = design @ estimator @ y - np.linalg.pinv(loadings) @ (loadings @ y - null_values)

    def compute_statistics(responses):
        residuals = responses - responses @ estimator.T @ design.T
        scores = np.einsum("bn,qn,ng->bqg", residuals, loadings, indicators, optimize=True)
        differences = responses @ loadings.T - null_values
        return np.vecdot(differences, np.matvec(np.linalg.inv(scores @ scores.mT), differences))

    draws = np.array(list(itertools.product(weight_values, repeat=indicators.shape[1])))
    statistics = compute_statistics(fitted + draws @ indicators.T * (y - fitted))
    return np.mean(statistics >= compute_statistics(y[None]) * (1 - 1e-8))


@pytest.mark.parametrize("factors", FIXED_EFFECTS, ids="+".join)
@pytest.mark.parametrize(("cluster_count", "weights"), [(10, None), (4, "w")])
def test_wild_bootstrap_matches_refitting_every_draw(factors, cluster_count, weights):
    data = make_clustered_data(cluster_count)
    design, roots = build_design(data, factors), np.sqrt([0.5, 1, 1.5])
    weight_values = [-1, 1] if cluster_count == 10 else [*roots, *-roots]
    identity, row_weights = np.eye(design.shape[1]), data.w.to_numpy() ** bool(weights)
    fits = [
        fr.ols(format_formula(factors), data, weights=weights, cluster="firm"),
        fr.ols(format_formula(factors, False), data, weights=weights, **CR2),
    ]
    for hypothesis, restrictions, null_values in [
        ("x - z = 0.1", identity[1:2] - identity[2], [0.1]),
        ("x = 0.3, z = 0", identity[1:3], [0.3, 0]),
        ("h", identity[3:5], [0, 0]),
    ]:
        expected = compute_refitted_pvalue(
            data, design, row_weights, restrictions, null_values, weight_values
        )
        for fit in fits:
            test = fit.test(hypothesis, method="wild")
            assert_close(test[["draws", "pvalue"]], [len(weight_values) ** cluster_count, expected])


def test_random_wild_draws_depend_on_the_seed_and_not_on_the_cluster_labels():
    data = make_clustered_data(13)

    def compute_pvalue(data, **options):
        fit = fr.ols("y ~ x + z", data, cluster="firm")
        return fit.test("z", method="wild", **options)["pvalue"]

    pvalue = compute_pvalue(data, draws=4000)
    assert pvalue == compute_pvalue(data.assign(firm=-data.firm)[::-1], draws=4000)
    assert pvalue != compute_pvalue(data, draws=4000, seed=1)
    assert_close(pvalue, compute_pvalue(data, draws=2**13), atol=0.03)


@pytest.mark.parametrize(
    ("options", "hypothesis", "message"),
    [
        ({}, "x", "clustered standard errors"),
        ({"cluster": ["firm", "year"]}, "x", "one column in cluster, not 2"),
        ({"cluster": "firm"}, "x * z = 1", "linear hypothesis"),
        ({"cluster": "firm", "solver": "glm", "family": "poisson"}, "x", "CR2"),
    ],
)
def test_wild_bootstrap_raises_where_it_is_invalid(options, hypothesis, message):
    fit = fr.fit("count ~ x + z", make_clustered_data(), **options)
    with pytest.raises(fr.NotAvailableError, match=message):
        fit.test(hypothesis, method="wild")


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "requires a column to cluster by"), ({"cluster": ["firm", "year"]}, "one column")],
)
def test_cr2_requires_one_cluster_column(options, message):
    with pytest.raises(fr.FormulaRegError, match=message):
        fr.ols("y ~ x", make_clustered_data(), cov_type="CR2", **options)


@pytest.mark.parametrize(
    ("sizes", "is_offered"), [([30] * 8, True), ([4] * 60, False), ([120] + [2] * 60, True)]
)
def test_diagnose_offers_cr2_for_few_or_unequal_clusters(sizes, is_offered):
    data = make_clustered_data().assign(firm=np.repeat(np.arange(len(sizes)), sizes))

    def get_remedy_options(**options):
        checks = fr.ols("y ~ x", data, **options).diagnose().checks
        check = next(check for check in checks if check.name == "few clusters")
        return [remedy.options for remedy in check.remedies]

    assert get_remedy_options(cluster="firm") == [{"cov_type": "CR2"}] * is_offered
    assert not get_remedy_options(**CR2)
