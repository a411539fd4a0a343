"""The saved format is decoupled from the classes and from term expansion.

The reference is the dataclass fields and the models recorded in tests/saved.
"""

import dataclasses
import json

import pytest
from support import ROOT, assert_close

import formulareg as fr
from formulareg.design import term_columns
from formulareg.formula import expansion
from formulareg.serialization import schema
from formulareg.serialization.model_file import _compute_checksum


def rewrite_saved_model(path, mutate):
    """Apply `mutate` to the model record in the file at `path`, and update the checksum."""
    document = json.loads(path.read_text())
    mutate(document["model"])
    path.write_text(
        json.dumps(document | {"sha256": _compute_checksum(document["model"], document["version"])})
    )


@pytest.mark.parametrize("tag", schema.RECORDS)
def test_the_schema_has_every_field_of_its_class(tag):
    fields = {field.name for field in dataclasses.fields(schema.resolve_record_class(tag))}
    assert set(schema.parse_record_fields(tag).values()) == fields


def test_saved_file_contains_terms_labels_and_settings(data, tmp_path):
    fr.lasso("y ~ h * x", data, alpha=0.1, l1_ratio=0.5).save(path := tmp_path / "m.json")
    model = json.loads(path.read_text())["model"]
    assert model["labels"] == ["h[T.v]", "h[T.w]", "x", "h[T.v]:x", "h[T.w]:x"]
    assert [len(term["variables"]) for term in model["terms"]] == [1, 1, 2]
    assert (model["settings"]["alpha"], model["settings"]["l1_ratio"]) == (0.1, 0.5)
    assert_close(fr.load(path).update(data=data).params, fr.load(path).params)


def test_load_rejects_reordered_columns(data, tmp_path):
    fr.ols("y ~ x + z", data).save(path := tmp_path / "m.json")
    rewrite_saved_model(path, lambda model: model["terms"].reverse())
    with pytest.raises(fr.DataError, match="columns differ from those"):
        fr.load(path)


def test_field_missing_from_older_file_uses_default(data, tmp_path):
    (fit := fr.ols("y ~ x + z", data)).save(path := tmp_path / "m.json")
    rewrite_saved_model(path, lambda model: model["solution"]["fields"].pop("attributes"))
    assert fr.load(path).bse.equals(fit.bse)


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
@pytest.mark.parametrize("name", ["crossed", "nested", "no_intercept", "dot"])
def test_load_does_not_repeat_term_expansion_or_factor_coding(version, name, monkeypatch):
    directory = ROOT / "tests/saved" / version / "recorded"
    records = map(json.loads, (directory / "answers.jsonl").read_text().splitlines())
    expected = next(record for record in records if record["model"] == name)
    # Patching `__code__` also affects the references that other modules have imported.
    monkeypatch.setattr(
        expansion.expand_formula.__wrapped__, "__code__", _reject_expansion.__code__
    )
    monkeypatch.setattr(term_columns.iter_coded_subterms, "__code__", _reject_coding.__code__)
    expansion.expand_formula.cache_clear()
    params = fr.load(directory / f"{name}.json").params
    assert list(params.index) == expected["labels"]
    assert_close(params, expected["params"])


def _reject_expansion(*args):
    raise AssertionError("Loading a saved model called expand_formula.")


def _reject_coding(*args):
    yield pytest.fail("Loading a saved model called iter_coded_subterms.")
