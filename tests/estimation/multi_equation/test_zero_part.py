"""The zero part accepts what a formula accepts. The oracle is a hurdle's separate logistic fit."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from support import assert_close

import formulareg as fr

ENV = {"halve": lambda values: values / 2, "cutoff": 0.3}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, z, u = rng.normal(size=(3, 300))
    y = (1 + rng.poisson(np.exp(x / 3))) * (rng.logistic(size=300) < z)
    columns = {
        "y": y,
        "x": x,
        "z": z,
        "my col": u,
        "t": np.arange(300),
        "g": rng.choice(list("abc"), 300),
    }
    return pd.DataFrame(columns).assign(patchy=lambda data: data["my col"].mask(data.t % 9 == 0))


@pytest.mark.parametrize(
    "zero_rhs, options",
    [
        ("poly(z, 2) + ns(x, df=3)", {}),
        ("0 + g + g:z", {}),
        ("C(g, Sum) * scale(z)", {}),
        ("`my col` + I(2 * `my col`) + z", {}),
        ("halve(z) + I(x > cutoff)", {"env": ENV}),
        ("lump(g, 2) + cut(z, 3)", {}),
        ("patchy + z", {}),
        ("patchy + z", {"missing": "impute"}),
        ("lag(z) + diff(x)", {"time": "t"}),
        ("I(lag(y) > 0)", {"time": "t"}),
        ("adstock(z, 0.5)", {"time": "t"}),
        ("i(g, z, ref='a')", {}),
    ],
)
def test_zero_part_equals_a_logistic_fit_also_after_saving(data, zero_rhs, options, tmp_path):
    fit = fr.glm("y ~ x", data, "poisson", hurdle=f"~ {zero_rhs}", **options)
    expected = fr.glm(f"I(y > 0) ~ {zero_rhs}", data, "binomial", **options)
    fit.save(tmp_path / "fit.json")
    loaded = fr.load(tmp_path / "fit.json", env=options.get("env"))
    for model in (fit, loaded, loaded.update(data=data)):
        assert list(model.params.index[2:]) == [f"zero:{label}" for label in expected.params.index]
        assert_close(model.coef_table()[2:], expected.coef_table(), 1e-5, 1e-8)
        log_odds = model.predict(data, scale="link")["zero"]
        assert_close(special.expit(log_odds), expected.predict(data), 1e-6)


def test_dot_in_the_zero_part_is_the_terms_of_the_count_part(data):
    fit = fr.glm(
        "y ~ . - t", data[["y", "x", "g", "t"]], "poisson", zero_inflation="~ . - g + log1p(t)"
    )
    expected = fr.glm("y ~ x + g", data, "poisson", zero_inflation="x + log1p(t)")
    pd.testing.assert_series_equal(fit.params, expected.params)


def test_forecast_of_a_hurdle_model_is_its_prediction(data):
    fit = fr.glm("y ~ x", data[:290], "poisson", hurdle="~ lag(z)", time="t")
    assert_close(
        fit.forecast(data[290:], interval="confidence"),
        fit.predict(data, interval="confidence")[290:],
    )
