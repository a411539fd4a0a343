"""A fit with a cached plan must equal a fit that plans from scratch."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import formulareg as fr
from formulareg.design import factors, plan
from formulareg.design.spec import layout
from formulareg.formula import expansion


def clear_caches():
    for module in (expansion, plan, factors, layout):
        for member in vars(module).values():
            if hasattr(member, "cache_clear"):
                member.cache_clear()


def make_data(seed=0, row_count=60):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "y": rng.normal(size=row_count),
            "x": rng.uniform(1, 9, row_count),
            "z": rng.integers(1, 5, row_count),
            "g": rng.choice(["a", "b", "c"], row_count),
            "w": rng.uniform(0.5, 2, row_count),
        }
    )


def summarize_fit(formula, data, options):
    """Return the labels, estimates, predictions and notes of a fit, or its error message."""
    try:
        result = fr.ols(formula, data, **options)
        tables = result.params, result.bse, result.predict(data)
    except fr.FormulaRegError as error:
        return str(error)
    return [table.to_csv() for table in tables], result.notes


def summarize_uncached_fits(cases):
    summaries = []
    for case in cases:
        clear_caches()
        summaries.append(summarize_fit(*case))
    return summaries


def make_binary_factor(data, dtype):
    return data.assign(g=(data.z % 2).astype(dtype))


DATA_CHANGES = {
    "unchanged": lambda data: data,
    "values": lambda data: data.assign(x=data.x**2, y=-data.y),
    "fewer rows": lambda data: data[::2],
    "number to text": lambda data: data.assign(z=data.z.astype(str)),
    "number to boolean": lambda data: data.assign(z=data.z > 2),
    "number to date": lambda data: data.assign(z=pd.to_datetime(data.z, unit="D")),
    "response to text": lambda data: data.assign(y=np.where(data.y > 0, "high", "low")),
    "integer to float": lambda data: data.assign(z=data.z.astype(float)),
    "integer levels": lambda data: make_binary_factor(data, int),
    "float levels": lambda data: make_binary_factor(data, float),
    "boolean levels": lambda data: make_binary_factor(data, bool),
    "renamed level": lambda data: data.assign(g=data.g.replace("a", "d")),
    "merged levels": lambda data: data.assign(g=data.g.replace("c", "b")),
    "one level": lambda data: data.assign(g="a"),
    "level order": lambda data: data.assign(g=pd.Categorical(data.g, data.g.unique()[::-1])),
    "column order": lambda data: data[data.columns[::-1]],
    "added column": lambda data: data.assign(k=np.cos(data.y)),
    "dropped column": lambda data: data.drop(columns="w", errors="ignore"),
    "column as index": lambda data: data.set_index("w") if "w" in data else data,
    "missing values": lambda data: data.assign(x=data.x.mask(data.y > 1)),
    "level lost to missing values": lambda data: data.assign(x=data.x.mask(data.g == "b")),
}
FORMULAS = [
    "y ~ .",
    "y ~ . - k",
    "y ~ x * g + z",
    "y~x*g+z",
    "y ~ 0 + C(g):log(x) + C(z)",
    "y ~ C(g, Sum) + poly(x, 2) + scale(log(x))",
    "y ~ bs(x, df=4) + I(z * k)",
    "y ~ C(g, ref=k) + x",
    "y ~ impute(x) + z | g",
    "I(y * 2) ~ log(x) + I(z) + ifelse(x > 4, z, 0) + I(w > 1)",
]
OPTIONS = [
    {},
    {"weights": "w"},
    {"cluster": "z"},
    {"subset": "y > -1"},
    {"missing": "impute"},
    {"missing": "raise"},
    {"by": "z"},
    {"env": {"k": 2}},
    {"env": {"k": 3}},
    {"env": {"k": "b"}},
    {"env": {"k": np.sqrt}},
    {"env": {"log": np.sqrt, "scale": np.exp}},
]


def make_random_cases(seed, case_count):
    """Return cases that each differ from the previous one in the formula, data or options."""
    rng, cases = np.random.default_rng(seed), []
    formula, data, options = FORMULAS[seed % len(FORMULAS)], make_data(seed), {}
    for change_type in rng.choice(3, case_count, p=[0.1, 0.6, 0.3]):
        if change_type == 0:
            formula = FORMULAS[rng.integers(len(FORMULAS))]
        elif change_type == 1:
            change = DATA_CHANGES[rng.choice(list(DATA_CHANGES))]
            data = change(make_data(rng.integers(3)))
        else:
            options = OPTIONS[rng.integers(len(OPTIONS))]
        cases.append((formula, data, options))
    return cases


@pytest.mark.slow
@pytest.mark.parametrize("formula", FORMULAS)
def test_cached_plan_follows_changes_of_data_and_options(formula):
    data = make_data()
    cases = [(formula, change(data), {"env": {"k": 1}}) for change in DATA_CHANGES.values()]
    cases += [(formula, data, options) for options in OPTIONS]
    expected = summarize_uncached_fits(cases)
    assert [summarize_fit(*case) for case in cases] == expected
    assert sum(not isinstance(summary, str) for summary in expected) >= 3


@pytest.mark.parametrize("seed", range(5))
def test_cached_plan_follows_random_sequences_of_changes(seed):
    cases = make_random_cases(seed, 25)
    expected = summarize_uncached_fits(cases)
    assert [summarize_fit(*case) for case in cases] == expected


def test_concurrent_fits_equal_sequential_uncached_fits():
    cases = make_random_cases(7, 30)
    expected = summarize_uncached_fits(cases)
    clear_caches()
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda case: summarize_fit(*case), cases * 3))
    assert actual == expected * 3


def test_equal_levels_of_different_types_keep_their_labels():
    labels = [
        fr.ols("y ~ C(g)", make_binary_factor(make_data(), dtype)).params.index[1]
        for dtype in (int, float, bool)
    ]
    assert labels == ["C(g)[T.1]", "C(g)[T.1.0]", "C(g)[T.True]"]


def test_error_shows_the_given_text_of_a_cached_formula():
    fr.ols("y ~ x + g", data := make_data())
    with pytest.raises(fr.FormulaError, match=r"y~x\+g\n {8}\^"):
        fr.ols("y~x+g", data.assign(g="a"))


def test_editing_returned_labels_does_not_affect_later_fits():
    data = make_data()
    fr.design_matrices("y ~ x", data)[1].columns.name = "edited"
    fr.ols("y ~ x", data).params.index.name = "edited"
    for index in fr.design_matrices("y ~ x", data)[1].columns, fr.ols("y ~ x", data).params.index:
        assert (index.name, list(index)) == (None, ["Intercept", "x"])


def test_fit_to_new_values_reuses_the_plan(monkeypatch):
    formula = "y ~ x * g + poly(w, 2)"
    expected_labels = list(fr.ols(formula, make_data(0)).params.index)
    for name in ("iter_coded_subterms", "assign_term_columns", "iter_column_labels"):
        monkeypatch.delattr(layout, name)
    assert list(fr.ols(formula, make_data(1)).params.index) == expected_labels


def test_cached_numeric_type_yields_to_a_function_in_env():
    formula, data = "y ~ log(x)", make_data()
    environments = {}, {"log": lambda x: x > 4}, {"log": lambda x: np.c_[x, x**2]}, {}
    labels = [list(fr.ols(formula, data, env=env).params.index[1:]) for env in environments]
    assert labels == [["log(x)"], ["log(x)[T.True]"], ["log(x)[1]", "log(x)[2]"], ["log(x)"]]


def test_cached_numeric_type_yields_to_the_type_of_a_column():
    data = make_data()
    columns = data.z, data.z > 2, np.where(data.z > 2, "b", "a"), data.z
    labels = [fr.ols("y ~ I(z)", data.assign(z=column)).params.index[1] for column in columns]
    assert labels == ["I(z)", "I(z)[T.True]", "I(z)[T.b]", "I(z)"]


def test_cached_numeric_type_does_not_skip_checks_of_values():
    data = make_data()
    assert fr.ols("y ~ log(x)", data).nobs == 60
    with pytest.raises(fr.FormulaError, match=r"log\(x\) is not finite in 60 rows"):
        fr.ols("y ~ log(x)", data.assign(x=-data.x))


def test_invalid_numeric_expression_raises_in_every_fit():
    for _ in range(2):
        with pytest.raises(fr.FormulaError, match="digits must be an integer"):
            fr.ols("y ~ round(x, 0.5)", make_data())


def test_cached_smooth_call_yields_to_a_function_in_env():
    data = make_data()
    for _ in range(2):
        with pytest.raises(fr.FormulaError, match="requires the gam solver"):
            fr.ols("y ~ s(x)", data)
        result = fr.ols("y ~ s(x)", data, env={"s": np.sqrt})
        np.testing.assert_allclose(result.params, np.polyfit(np.sqrt(data.x), data.y, 1)[::-1])


def test_caches_do_not_keep_data_or_env_alive():
    def multiply_by_two(x):
        return 2 * x

    values = np.random.default_rng(0).normal(size=60)
    data = pd.DataFrame({"x": values, "y": values**2, "g": make_data().g}, copy=False)
    assert fr.ols("y ~ f(x) + g", data, env={"f": multiply_by_two}).nobs == 60
    references = weakref.ref(values), weakref.ref(multiply_by_two)
    del values, data, multiply_by_two
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_editing_the_frame_changes_neither_the_result_nor_its_refit():
    data = make_data()
    result = fr.ols("y ~ x + g", data)
    assert list(data) == ["y", "x", "z", "g", "w"]
    data.loc[:, ["x", "z"]] = 1
    data.columns = list("abcde")
    x = np.c_[np.ones(60), make_data().x, pd.get_dummies(make_data().g, drop_first=True)]
    for fit, columns in (result, x), (result.update(". ~ . + z"), np.c_[x, make_data().z]):
        expected = columns @ np.linalg.lstsq(columns, make_data().y)[0]
        np.testing.assert_allclose(fit.fittedvalues, expected, atol=1e-12)
