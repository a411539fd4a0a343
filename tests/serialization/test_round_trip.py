"""Saving and loading, against the original fit and the results recorded in tests/saved.

Corrupt files must raise a `FormulaRegError`.
"""

import json
import runpy
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, assert_close, make_regression_data

import formulareg as fr
from formulareg.serialization.model_file import _compute_checksum

SAVED_MODEL_PATHS = sorted((ROOT / "tests/saved").glob("v*/*.json"))


@pytest.mark.parametrize(
    "path", SAVED_MODEL_PATHS, ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_models_of_every_released_format_load(path):
    """Each model must reproduce the predictions recorded when it was saved."""
    expected, fit = pd.read_csv(path.parent / "predictions.csv"), fr.load(path)
    assert_close(fit.predict(expected), expected[path.stem], 1e-10)
    assert fit.formula[:20] in str(fit.summary())


RECORDER = runpy.run_path(str(ROOT / "tests/saved/record.py"))
RECORDED_RESULTS = {
    f"{path.parents[1].name}/{record['model']}": (path.parent, record)
    for path in sorted((ROOT / "tests/saved").glob("v*/recorded/answers.jsonl"))
    for record in map(json.loads, path.read_text().splitlines())
}


@pytest.mark.parametrize("name", RECORDED_RESULTS)
def test_released_model_reproduces_recorded_results(name):
    directory, expected = RECORDED_RESULTS[name]
    fit = fr.load(directory / f"{expected['model']}.json", env=RECORDER["ENV"])
    actual = RECORDER["compute_reference_outputs"](fit, RECORDER["make_training_data"]()[:4])
    assert actual.get("labels") == expected.get("labels")
    for statistic in expected.keys() - {"model", "labels"}:
        assert_close(actual[statistic], expected[statistic], 1e-9, 1e-12)
    assert fit.formula[:20] in str(fit.summary())


FEATURE_RECORDER = runpy.run_path(str(ROOT / "tests/saved/record_features.py"))
FEATURE_RESULTS = {
    f"{path.parents[1].name}/{record['model']}": (path.parent, record)
    for path in sorted((ROOT / "tests/saved").glob("v*/features/answers.jsonl"))
    for record in map(json.loads, path.read_text().splitlines())
}


@pytest.mark.filterwarnings("ignore:The prediction is", "ignore:The interval is")
@pytest.mark.parametrize("name", FEATURE_RESULTS)
def test_released_feature_reproduces_recorded_results(name):
    directory, expected = FEATURE_RESULTS[name]
    fit = fr.load(directory / f"{expected['model']}.json")
    actual = FEATURE_RECORDER["compute_reference_outputs"](
        fit, FEATURE_RECORDER["make_training_data"]()
    )
    # The smooth tests that release 0.2.0 recorded for these models are superseded: it omitted a
    # shared linear component, or tested within the fixed effects.
    corrected_statistics = (
        {"smooths"} if name in ("v2/gam_shared_line", "v2/gam_effects") else set()
    )
    for statistic in expected.keys() - {"model", *corrected_statistics}:
        assert_close(actual[statistic], expected[statistic], 1e-9, 1e-12)
    assert fit.formula[:20] in str(fit.summary())


def test_a_loaded_model_keeps_its_inference(data, tmp_path):
    fit = fr.ols("y ~ x * z + C(firm %% 40) + C(round(x * 4))", data, cluster="firm")
    fit.save(tmp_path / "m.json")
    loaded = fr.load(tmp_path / "m.json")
    for method in (
        lambda model: model.bse,
        lambda model: model.vif(),
        lambda model: model.anova(2),
        lambda model: model.test("x = z"),
        lambda model: model.importance(),
    ):
        assert method(loaded).equals(method(fit))


def test_load_requires_custom_functions_in_env(data, tmp_path):
    fit = fr.ols("y ~ f(x, k)", data, env={"f": np.hypot, "k": 3})
    fit.save(tmp_path / "m.json")
    with pytest.raises(fr.SettingError, match="calls f"):
        fr.load(tmp_path / "m.json")
    assert fr.load(tmp_path / "m.json", env={"f": np.hypot}).predict(data).equals(fit.predict(data))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[:-40], "damaged"),
        (lambda text: text.replace('"version": 3', '"version": 4'), "newer formulareg"),
        (lambda text: text.replace('"nobs": 300', '"nobs": 301'), "checksum"),
        (lambda text: "[1]", "not a model"),
        (lambda text: "[" * 100_000, "damaged"),
    ],
)
def test_load_rejects_corrupt_or_newer_file(data, tmp_path, corrupt, message):
    fr.ols("y ~ x", data).save(path := tmp_path / "m.json")
    path.write_text(corrupt(path.read_text()))
    with pytest.raises(fr.DataError, match=message):
        fr.load(path)


def test_a_failed_save_keeps_the_old_file(data, tmp_path):
    (path := tmp_path / "m.json").write_text("old")
    with pytest.raises(fr.FormulaRegError, match="cannot be saved"):
        fr.fit("y ~ x", data, _UnserializableSolver()).save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


class _UnserializableSolver:
    def solve(self, problem):
        return fr.Linear(0.0, np.ones(1), facts={"thing": object()})


@settings(max_examples=150)
@given(
    st.sampled_from(SAVED_MODEL_PATHS),
    st.randoms(),
    st.sampled_from([None, -1, 0, 10**12, 1.5, "x", [], [0], {}, True]),
)
def test_mutated_file_loads_or_raises_formulareg_error(tmp_path_factory, path, rng, value):
    document = json.loads(path.read_text())
    parent, key = document, "model"
    while isinstance(child := parent[key], dict | list) and child and rng.random() < 0.93:
        parent, key = (
            child,
            rng.choice(list(child) if isinstance(child, dict) else range(len(child))),
        )
    parent[key] = value
    document["sha256"] = _compute_checksum(document["model"], document["version"])
    (edited_path := tmp_path_factory.getbasetemp() / "edited.json").write_text(json.dumps(document))
    with suppress(fr.FormulaRegError):
        assert isinstance(fr.load(edited_path), fr.Result)


def test_clustered_standard_errors_of_singleton_levels_round_trip(tmp_path):
    data = make_regression_data(30_000).assign(
        g=lambda d: np.minimum(d.index, 5000), c=lambda d: d.index // 2
    )
    fit = fr.ols("y ~ C(g) + x + I(x^2) + z + w + h", data.assign(y=data.y.round()), cluster="c")
    fit.save(tmp_path / "m.json")
    assert fr.load(tmp_path / "m.json").bse.equals(fit.bse)
