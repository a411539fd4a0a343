"""A model file with a valid checksum and a damaged value is rejected on loading, or still works."""

import json
import random
import runpy
import warnings
from contextlib import suppress
from functools import reduce
from operator import getitem

import numpy as np
import pytest
from support import ROOT

import formulareg as fr
from formulareg.serialization.fit_codec import _SPEC_ATTRIBUTES_BY_KEY
from formulareg.serialization.model_file import _compute_checksum

DATA = runpy.run_path(str(ROOT / "tests/saved/record_features.py"))["make_training_data"]()[:16]
PATHS = {
    f"{directory}/{path.stem}": path
    for directory in ("econometrics", "responses", "mixed", "glmm")
    for path in sorted((ROOT / "tests/saved/v3" / directory).glob("*.json"))
}
REPLACEMENTS = [None, "a", 7, -1.5, [], [1], True]


def is_array(value):
    return isinstance(value, dict) and value.get("type") == "array"


def iter_entries(value):
    """Yield (container, key) for each nested entry, except within arrays and late in long lists."""
    if isinstance(value, dict | list) and not is_array(value):
        for key in sorted(value) if isinstance(value, dict) else range(min(len(value), 4)):
            yield value, key
            yield from iter_entries(value[key])


def perturb_entry(container, key, rng):
    """Reshape, delete or replace `container[key]`."""
    value = container[key]
    if is_array(value) and value["shape"] and rng.random() < 0.7:
        array = np.array(value["values"], object).reshape(value["shape"])
        axis = rng.randrange(array.ndim)
        array = rng.choice([array.repeat(2, axis), np.delete(array, slice(1), axis), array[None]])
        value |= {"shape": list(array.shape), "values": array.ravel().tolist()}
    elif rng.random() < 0.3:
        del container[key]
    else:
        container[key] = rng.choice(REPLACEMENTS)


@pytest.mark.parametrize("name", PATHS)
def test_damaged_model_raises_formulareg_error_or_predicts(name, tmp_path):
    count = 4
    rng, path, rejected_count = random.Random(f"{name} {count}"), tmp_path / "model.json", 0
    for _ in range(count):
        document = json.loads(PATHS[name].read_text())
        perturb_entry(*rng.choice(list(iter_entries(document["model"]))), rng)
        path.write_text(json.dumps(document | {"sha256": _compute_checksum(document["model"], 3)}))
        try:
            result = fr.load(path)
        except fr.FormulaRegError:
            rejected_count += 1
            continue
        with warnings.catch_warnings(action="ignore"), suppress(fr.FormulaRegError):
            assert len(result.predict(DATA)) == len(DATA)
            assert str(result.summary())
    assert rejected_count >= count // 4


def set_entry(model, keys, change):
    """Replace the entry of `model` at the space-separated `keys` with `change(entry)`."""
    *parent_keys, key = (int(key) if key.isdigit() else key for key in keys.split())
    container = reduce(getitem, parent_keys, model)
    container[key] = change(container[key])


def repeat_second_item(items):
    return [items[1], *items[1:]]


def drop_last(items):
    return items[:-1]


def shrink_vector(array):
    return array | {"shape": [array["shape"][0] - 1], "values": array["values"][1:]}


KEY_BY_ATTRIBUTE = {name: key for key, name in _SPEC_ATTRIBUTES_BY_KEY.items()}
TRANSFORM_FIELDS = f"{KEY_BY_ATTRIBUTE['fitted_transforms']} items 0 1 fields"
DAMAGES = {
    "duplicate reference level": (
        "y ~ g",
        {},
        "shapes items 0 1 fields levels",
        repeat_second_item,
    ),
    "duplicate fixed effect": (
        "y ~ x | g",
        {},
        "effect_levels 0 fields levels 0",
        repeat_second_item,
    ),
    "duplicate random group": (
        "y ~ (1 | g)",
        {},
        "random_levels 0 fields levels 0",
        repeat_second_item,
    ),
    "column type in a call": ("y ~ log(x)", {}, "kinds items", drop_last),
    "unknown column type": ("y ~ x", {}, "kinds items 1 1", str.upper),
    "adstock without time": ("y ~ adstock(x, 0.5)", {"time": "t"}, "options time", lambda _: None),
    "lag without an order": (
        "y ~ lag(x)",
        {"time": "t"},
        "history fields shifts items 0 1",
        drop_last,
    ),
    "short cell": ("y ~ i(g, x)", {}, f"{TRANSFORM_FIELDS} cells 0", drop_last),
    "duplicate cell": ("y ~ i(g, x)", {}, f"{TRANSFORM_FIELDS} cells", repeat_second_item),
    "lumped level": ("y ~ lump(g)", {}, f"{TRANSFORM_FIELDS} targets", drop_last),
    "spline knot": ("y ~ cr(x, df=4)", {}, f"{TRANSFORM_FIELDS} knots", shrink_vector),
    "binary level": (
        "factor(y > 0) ~ x",
        {"family": "binomial"},
        "outcomes fields levels",
        drop_last,
    ),
    "duplicate response level": (
        "g ~ x",
        {"family": "multinomial"},
        "outcomes fields coding fields levels",
        repeat_second_item,
    ),
    "local axis": ("y ~ x", {"solver": "lwlr"}, "solution fields axes", shrink_vector),
    "lattice table": (
        "y ~ x",
        {"solver": "lattice"},
        "solution fields coefficients",
        shrink_vector,
    ),
    "group mask": ("y ~ x", {"by": "g"}, "solution fields is_fitted", shrink_vector),
    "by column": ("y ~ x", {"by": "g"}, "options by", drop_last),
}


@pytest.mark.parametrize(("formula", "options", "keys", "change"), DAMAGES.values(), ids=DAMAGES)
def test_inconsistent_encoding_is_rejected_on_loading(formula, options, keys, change, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "model.json"
    data = {"y": rng.normal(size=60), "x": rng.random(60), "g": [*"abc"] * 20, "t": np.arange(60)}
    fr.fit(formula, data, **options).save(path)
    fr.load(path)
    document = json.loads(path.read_text())
    set_entry(document["model"], keys, change)
    path.write_text(json.dumps(document | {"sha256": _compute_checksum(document["model"], 3)}))
    with pytest.raises(fr.DataError, match="is damaged"):
        fr.load(path)
