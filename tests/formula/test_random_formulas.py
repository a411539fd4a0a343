"""Any formula gives a fit that prints and predicts, or raises `FormulaRegError`."""

import random
import re
import warnings

import numpy as np
import pandas as pd
import pytest

import formulareg as fr

ROW_COUNT = 72
TOKEN_PATTERN = re.compile(r"[\w.]+|\|\||\S")
INSERTED_TOKENS = [*"|~()[]+-*:/^,.01", "||", "[[", "]]", "%in%", "=", "x", "g", "y", "(1|g)", "''"]
# Each symbol in angle brackets expands to one of its alternatives.
GRAMMAR = {
    "number": ["x", "x", "x", "z", "z", "z", "w", "w", "t", "partial", "constant", "log(w)"],
    "factor": ["g", "g", "g", "h", "h", "h", "unit", "flag", "t", "single", "row", "C(t)", "g:h"],
    "variable": [*["<number>"] * 3, *["<factor>"] * 2, "<call>"],
    "value": ["0", "1", "1", "2", "2", "3", "0.5", "0.5", "-1", "'a'", "TRUE", "c(1, 2)", "Inf"],
    "call": [
        "i(<factor>)",
        "i(<factor>, <variable>)",
        "i(<factor>, <variable>, ref=<value>)",
        "i(t, keep=<value>)",
        "adstock(<variable>, 0.5)",
        "adstock(<number>, <value>)",
        "lag(<variable>)",
        "diff(<number>, <value>)",
        "poly(<number>, 2)",
        "scale(<variable>)",
        "offset(<number>)",
    ],
    "term": [*["<variable>"] * 6, "<call>", "<variable>:<variable>", "<number> * <factor>", "0"],
    "terms": ["<term>", "<term>", "<term> + <term>", "1"],
    "smooth": ["s(<variable>, k=4)", "s(x, k=4, by=<variable>)", "te(x, <number>, k=3)"],
    "group": ["<factor>", "<factor>", "<factor>/<factor>", "<variable>"],
    "slope": ["1", "<number>", "0 + <number>"],
    "random": ["(1 | <group>)", "(<terms> | <group>)", "(<terms> || <group>)"],
    "effect": [
        "<factor>",
        "<variable>",
        "<factor>[<variable>]",
        "<factor>[[<variable>]]",
        "<factor>[<number>, <number>]",
        "<factor>^<factor>",
        "<effect> + <effect>",
    ],
    "instruments": ["<variable> ~ <terms> + v", "<terms> ~ <terms> + v + u"],
    "any": [
        *["<terms>"] * 6,
        "<terms> + <random>",
        "<terms> + <smooth>",
        "<terms> | <effect>",
        "<terms> | <instruments>",
        ".",
        ". - row - unit + <term>",
    ],
}
# The formula and options of each type of model.
MODELS = {
    "mixed": ("y ~ <any> + <random>", {}),
    "generalized mixed": ("count ~ <terms> + (<slope> | <factor>)", {"family": "poisson"}),
    "additive": ("y ~ <smooth> + <any>", {}),
    "fixed effects": ("y ~ <any> | <effect>", {}),
    "poisson fixed effects": ("count ~ <terms> | <effect>", {"family": "poisson"}),
    "instruments": ("y ~ <any> | <instruments>", {}),
    "absorbed instruments": ("y ~ <terms> | <effect> | <instruments>", {"cluster": "unit"}),
    "zero-inflated": ("count ~ <any>", {"family": "poisson", "zero_inflation": "~ <any>"}),
    "hurdle": ("count ~ <any>", {"family": "negative_binomial", "hurdle": "~ <any>"}),
    "ordinal": ("grade ~ <any>", {"family": "ordinal"}),
    "multinomial": ("grade ~ <any>", {"family": "multinomial"}),
}


def make_panel_data():
    rng, index = np.random.default_rng(0), np.arange(ROW_COUNT)
    data = pd.DataFrame(rng.normal(size=(ROW_COUNT, 5)), columns=list("xyzuv"))
    return data.assign(
        w=rng.uniform(1, 3, ROW_COUNT),
        g=rng.choice(list("abcd"), ROW_COUNT),
        h=rng.choice(list("abc"), ROW_COUNT),
        flag=rng.random(ROW_COUNT) < 0.5,
        unit=index // 8,
        t=index % 8,
        row=index,
        single="a",
        constant=2.0,
        partial=data.u.mask(index % 7 == 0),
        count=rng.poisson(3, ROW_COUNT) * (rng.random(ROW_COUNT) < 0.7),
        grade=pd.Categorical(rng.choice(list("abc"), ROW_COUNT), ordered=True),
    )


DATA = make_panel_data()


def expand_symbols(template, rng):
    return re.sub(r"<(\w+)>", lambda m: expand_symbols(rng.choice(GRAMMAR[m[1]]), rng), template)


def generate_text(template, rng):
    """Expand `template`. With probability 1/4, also insert, replace or delete one token."""
    text = expand_symbols(template, rng)
    if rng.random() < 0.75:
        return text
    start, end = rng.choice([match.span() for match in TOKEN_PATTERN.finditer(text)])
    token = rng.choice(INSERTED_TOKENS)
    return text[:start] + rng.choice([token, token + text[start:end], ""]) + text[end:]


def generate_arguments(model_name, seed):
    rng, (template, options) = random.Random(f"{model_name} {seed}"), MODELS[model_name]
    options = {
        name: generate_text(text, rng) if "~" in text else text for name, text in options.items()
    }
    return generate_text(template, rng), options | {"time": "t", "panel": "unit"}


def is_fitted(formula, options, path):
    """Return False if the fit raises `FormulaRegError`. Otherwise use the fit and return True."""
    with warnings.catch_warnings(action="ignore", category=fr.FormulaRegWarning):
        try:
            result = fr.fit(formula, DATA, **options)
        except fr.FormulaRegError:
            return False
        assert str(result.summary())
        predictions = result.predict(DATA)
        assert len(predictions) == ROW_COUNT
        result.save(path)
        np.testing.assert_allclose(fr.load(path).predict(DATA), predictions, 1e-7, 1e-9)
    return True


@pytest.mark.parametrize("model_name", MODELS)
@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 24), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_formula_fits_or_raises_formulareg_error(model_name, seeds, tmp_path):
    path = tmp_path / "model.json"
    fit_count = sum(is_fitted(*generate_arguments(model_name, seed), path) for seed in seeds)
    assert fit_count >= len(seeds) // 20


@pytest.mark.parametrize("name", ["single", "row"])
def test_dot_does_not_omit_uninformative_column_that_is_an_instrument(name):
    with pytest.raises(fr.FormulaError, match=rf"(?s){name}.*level.*\^"):
        data = DATA[["y", "x", "z", "v", name]].astype({name: str})
        fr.fit(f"y ~ . | x ~ {name} + v", data)


def test_endogenous_regressor_that_an_interaction_spans_raises():
    with pytest.raises(fr.DataError, match="The endogenous x is collinear"):
        fr.fit("y ~ g + x:g | x ~ v", DATA)


@pytest.mark.parametrize("right_side", ["x:z | x ~ v", "1 | x ~ v + x:z"])
def test_first_stage_may_contain_an_interaction_of_its_response(right_side):
    columns = np.c_[np.ones(ROW_COUNT), DATA.v, DATA.x * DATA.z]
    first_stage = fr.fit(f"y ~ {right_side}", DATA).first_stage["x"]
    np.testing.assert_allclose(first_stage.params, np.linalg.lstsq(columns, DATA.x)[0])
