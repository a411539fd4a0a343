"""Recorded models reproduce the outputs of the fits that wrote them, or are reported as damaged."""

import json
import runpy

import pytest
from support import ROOT, assert_close

import formulareg as fr
from formulareg.serialization.model_file import _compute_checksum

RECORDERS = {
    name: runpy.run_path(str(ROOT / f"tests/saved/record_{name}.py"))
    for name in ("mixed", "glmm", "econometrics", "responses")
}
RESULTS = {
    f"{path.parents[1].name}/{name}/{record['model']}": (path.parent, record)
    for name in RECORDERS
    for path in sorted((ROOT / "tests/saved").glob(f"v*/{name}/answers.jsonl"))
    for record in map(json.loads, path.read_text().splitlines())
}


@pytest.mark.parametrize("name", RESULTS)
@pytest.mark.filterwarnings("ignore:The interval is NaN .* at a bound")
def test_saved_model_reproduces_recorded_results(name):
    directory, expected = RESULTS[name]
    fit = fr.load(directory / f"{expected['model']}.json")
    recorder = RECORDERS[directory.name]
    actual = recorder["compute_reference_outputs"](fit, recorder["make_training_data"]())
    for statistic in expected.keys() - {"model"}:
        # Degrees of freedom and intervals are recomputed by finite differences.
        assert_close(actual[statistic], expected[statistic], 1e-5, 1e-9)
    assert fit.formula in str(fit.summary())


def iter_arrays(value):
    """Yield the encoded arrays in `value`, except those of the least-squares fit."""
    if isinstance(value, list):
        for item in value:
            yield from iter_arrays(item)
    elif isinstance(value, dict) and value.get("type") == "array":
        yield value
    elif isinstance(value, dict):
        yield from iter_arrays([value[key] for key in value.keys() - {"least_squares"}])


def assert_is_damaged(document, path):
    checksum = _compute_checksum(document["model"], document["version"])
    path.write_text(json.dumps(document | {"sha256": checksum}))
    with pytest.raises(fr.DataError, match="is damaged"):
        fr.load(path)


@pytest.mark.parametrize("name", ["mixed/nested", "glmm/negative_binomial"])
def test_array_of_wrong_shape_is_reported_on_loading(name, tmp_path):
    document = json.loads((ROOT / f"tests/saved/v3/{name}.json").read_text())
    arrays = list(iter_arrays(document["model"]["solution"]))
    assert len(arrays) > 10
    for array in arrays:
        original = dict(array)
        array |= {
            "shape": [2 * array["shape"][0], *array["shape"][1:]],
            "values": 2 * array["values"],
        }
        assert_is_damaged(document, tmp_path / "model.json")
        array |= original


@pytest.mark.parametrize("key", ["modes", "loadings", "block_sizes"])
def test_missing_factor_in_by_group_is_reported_on_loading(key, tmp_path):
    document = json.loads((ROOT / "tests/saved/v3/mixed/by.json").read_text())
    document["model"]["solution"]["fields"]["members"][1]["fields"][key].pop()
    assert_is_damaged(document, tmp_path / "model.json")
