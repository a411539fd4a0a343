"""The REPL's `test` command passes its options to the wild cluster bootstrap."""

import pytest
from cli_support import run_session

import formulareg as fr


@pytest.mark.parametrize("separator", [" ", ", "])
def test_options_after_the_hypothesis_select_the_bootstrap(data, tmp_path, separator):
    data.to_csv(tmp_path / "data.csv", index=False)
    session = run_session(f"use {tmp_path}/data.csv", "y ~ x + z, cluster=firm")
    outcome = session.execute_line(f"test x = 0.5, z = -1{separator}method=wild draws=777 seed=3")
    fit = fr.ols("y ~ x + z", data, cluster="firm")
    expected = fit.test("x = 0.5, z = -1", method="wild", draws=777, seed=3)
    assert f"777   {expected['pvalue']:.3f}" in "".join(map(str, outcome.content))
