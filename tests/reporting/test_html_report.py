"""The opening, the contents and the effects of the HTML report, against statsmodels."""

import html
import re

import numpy as np
import pytest
import statsmodels.formula.api as smf
from support import assert_close

import formulareg as fr


def write_report(fit, tmp_path, **options):
    fit.report(tmp_path / "report.html", **options)
    return html.unescape((tmp_path / "report.html").read_text())


def extract_effect_per_sd(page, name):
    return float(re.search(rf">{name}</td><td[^>]*>per SD[^<]*</td><td[^>]*>([^<]*)", page)[1])


def test_report_opens_with_the_fit_its_findings_and_a_link_to_each_section(data, tmp_path):
    data = data.assign(y=data.y + 5 * (data.x - data.x.mean()) ** 2)
    fit = fr.ols("y ~ x + z", data)
    page = write_report(fit, tmp_path)
    opening = page.partition("<nav>")[0]
    assert f"{smf.ols('y ~ x + z', data).fit().rsquared:.1%} of the variance of y" in opening
    findings = fit.diagnose().findings
    assert findings
    assert all(check.finding in opening for check in findings)
    links = re.findall(r'<a href="#([^"]+)">([^<]+)', page)
    assert links == re.findall(r'<section id="([^"]+)"><h2>([^<]+)', page)
    assert {"Added-variable plots", "Cook's distances"} <= {heading for _, heading in links}


def test_logistic_report_names_its_scales_and_has_effects_per_sd(data, tmp_path):
    data = data.assign(event=(data.y > data.y.median()).astype(int), z=data.z * 1000)
    slopes = smf.logit("event ~ x + z", data).fit(disp=False).get_margeff().margeff
    expected = slopes * data[["x", "z"]].std(ddof=0)
    page = write_report(
        fr.glm("event ~ x + z", data, family="binomial"), tmp_path, exponentiate=True
    )
    assert_close([extract_effect_per_sd(page, name) for name in "xz"], expected, 1e-3)
    assert f"{expected.abs().idxmax()} has the largest" in page
    for phrase in ("odds ratio", "probability scale", "log-odds scale", "The numeric VIF counts"):
        assert phrase in page


def test_effect_per_sd_counts_frequency_weights(data, tmp_path):
    counts = np.where(data.z > data.z.median(), 9, 1)
    repeated = data.loc[data.index.repeat(counts)]
    expected = np.polyfit(repeated.z, repeated.y, 1)[0] * repeated.z.std(ddof=0)
    page = write_report(fr.ols("y ~ z", data, freq_weights=counts), tmp_path)
    assert_close(extract_effect_per_sd(page, "z"), expected, 1e-3)


@pytest.mark.parametrize("by", [None, "h"])
def test_loaded_model_writes_an_exponentiated_report(data, tmp_path, by):
    fr.ols("log(w) ~ x + z", data, by=by).save(tmp_path / "model.json")
    page = write_report(fr.load(tmp_path / "model.json"), tmp_path, exponentiate=True)
    assert "ratios of geometric means" in page
    assert f"relates log(w) to x and z, and is fitted to {len(data)} observations" in page
