"""Saved models omit the labels of levels without an estimate, and predict like the original fit."""

import json

import numpy as np
import pandas as pd
import pytest
from support import assert_close

import formulareg as fr

pytestmark = pytest.mark.filterwarnings("ignore::formulareg.FormulaRegWarning")

MODEL_CASES = [
    ("y ~ x | email", {}),
    ("y ~ x | id", {}),
    ("y ~ x | site + email:site", {}),
    ("y ~ x | email", {"by": "site"}),
    ("count ~ x | email", {"solver": "glm", "family": "poisson"}),
    ("I(count * (email != 'b')) ~ x | email", {"solver": "glm", "family": "poisson", "by": "site"}),
    ("y ~ x + lump(email, 10)", {}),
    ("y ~ x + lump(id, 10)", {"solver": "lasso"}),
    ("y ~ x", {"by": "email"}),
    ("log(y) ~ x", {"by": ["site", "id"]}),
    ("count ~ x", {"solver": "glm", "family": "poisson", "by": "email"}),
]


@pytest.fixture
def personal_data():
    """Return data in which 12 personal `email` and `id` values each occur in one row."""
    rng = np.random.default_rng(0)
    emails = [f"person{i}@example.org" for i in range(12)] + ["a", "b", "z"] * 30
    data = pd.DataFrame({"email": emails, "x": rng.normal(size=102), "site": ["u", "v"] * 51})
    data["id"] = data.email.map({"a": 1, "b": 2, "z": 10**9}).fillna(
        data.index.to_series() + 98765400
    )
    data = data.assign(y=9 + data.x + rng.normal(size=102), count=rng.poisson(3, 102))
    return data.astype({"id": int}).sample(frac=1, random_state=0)


@pytest.mark.parametrize(("formula", "options"), MODEL_CASES)
def test_unestimated_level_labels_are_redacted_and_predictions_unchanged(
    personal_data, tmp_path, formula, options
):
    fit, path = fr.fit(formula, personal_data, **options), tmp_path / "model.json"
    loaded = fit
    for _ in range(2):  # the second iteration saves the loaded model
        loaded.save(path)
        assert "example.org" not in path.read_text()
        assert "987654" not in path.read_text()
        loaded = fr.load(path)
        for unseen in ("raise", "missing", "average"):
            assert_close(
                loaded.predict(personal_data, unseen=unseen),
                fit.predict(personal_data, unseen=unseen),
            )
        assert_close(
            loaded.predict(personal_data, scale="original"),
            fit.predict(personal_data, scale="original"),
        )
        assert "example.org" not in str(loaded.summary())
    if "|" in formula and "by" not in options:
        for name, level_effects in fit.fixed_effects.items():
            assert loaded.fixed_effects[name].to_dict() == level_effects.to_dict()


def test_unseen_level_warns_after_redaction(personal_data, tmp_path):
    for formula, options in (("y ~ x | email", {}), ("y ~ x", {"by": "email"})):
        fr.ols(formula, personal_data, **options).save(path := tmp_path / "model.json")
        with pytest.warns(fr.FormulaRegWarning, match="NaN for 1 row"):
            assert fr.load(path).predict({"x": [1.0], "email": ["new"]}).isna().all()


def test_load_ignores_json_key_order(personal_data, tmp_path):
    fit = fr.ols("y ~ x * site + I(x^2) + email", personal_data)
    fit.save(path := tmp_path / "model.json")
    reordered = json.loads(path.read_text(), object_pairs_hook=lambda pairs: dict(pairs[::-1]))
    path.write_text(json.dumps(reordered, indent=1))
    assert str(fr.load(path).summary()) == str(fit.summary())
