"""`diagnose` says when a treatment of a single cluster has no cluster-robust standard error."""

import numpy as np
import pandas as pd
import pytest

import formulareg as fr


def make_panel(cluster_count=20, treated_count=1):
    rng = np.random.default_rng(0)
    firm, year = np.divmod(np.arange(20 * cluster_count), 20)
    x, noise, instrument_noise = rng.normal(size=(3, len(firm)))
    y = x + noise + rng.normal(size=cluster_count)[firm]
    data = pd.DataFrame({"firm": firm, "year": year, "x": x, "y": y, "z": x + instrument_noise})
    return data.assign(
        treat=1 * (firm < treated_count),
        post=1 * ((firm < treated_count) & (year >= 10)),
        grade=np.digitize(y, [-0.5, 0.5]),
        unit=2 * firm + year % 2,
    )


def collect_findings(fit):
    return {check.name: check for check in fit.diagnose().findings}


@pytest.mark.parametrize(
    ("formula", "label", "options"),
    [
        ("y ~ treat + x", "treat", {}),
        ("y ~ C(treat) + x", "C(treat)[T.1]", {"cov_type": "CR2"}),
        ("y ~ post + x | firm + year", "post", {}),
        ("y ~ post + x + C(firm)", "post", {}),
        ("y ~ treat | x ~ z", "treat", {}),
        ("I(y > 0) ~ treat + x", "treat", {"family": "binomial"}),
        ("grade ~ treat + x", "treat", {"family": "ordinal"}),
    ],
)
def test_finding_names_the_coefficient_and_offers_no_remedy(formula, label, options):
    fit = fr.fit(formula, make_panel(), cluster="firm", **options)
    check = collect_findings(fit)["single cluster"]
    assert np.isnan(fit.bse[label])
    assert check.finding.startswith(f"There is no standard error for {label}:")
    assert not check.advice


def test_finding_does_not_need_few_clusters():
    findings = collect_findings(fr.ols("y ~ treat + x", make_panel(60), cluster="firm"))
    assert list(findings) == ["single cluster"]


@pytest.mark.parametrize("formula", ["y ~ treat + x", "y ~ x + C(firm)", "y ~ x + C(unit)"])
def test_two_treated_clusters_and_nested_factors_give_no_finding(formula):
    findings = collect_findings(fr.ols(formula, make_panel(treated_count=2), cluster="firm"))
    assert "single cluster" not in findings
    assert findings["few clusters"].advice == ('update(cov_type="CR2")',)


def test_cr2_is_not_advised_if_it_gives_no_slope_a_standard_error():
    fit = fr.ols("y ~ post | firm + year", make_panel(), cluster="firm")
    assert not collect_findings(fit)["few clusters"].advice


def test_advice_to_cluster_names_the_coefficient_that_it_cannot_test():
    fit = fr.ols("y ~ treat + x", make_panel())
    check = collect_findings(fit)["clustering"]
    assert "nor CR2 can test treat" in check.finding
    assert np.isfinite(fit.update(check.remedies[0].formula).bse["treat"])
