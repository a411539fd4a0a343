"""`diagnose()` finds an outlier among rows of high leverage, and advises only practical remedies."""

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import formulareg as fr


def get_check(fit, name):
    return next(check for check in fit.diagnose().checks if check.name == name)


def test_influential_outlier_is_detected_behind_larger_cooks_distances():
    rng = np.random.default_rng(0)
    x, errors = rng.normal(size=(2, 200))
    x[:7], errors[:7] = [0, *[8] * 6], [7, *[2.2, -2.2] * 3]
    data = pd.DataFrame({"x": x, "y": x + errors})
    distances = smf.ols("y ~ x", data).fit().get_influence().cooks_distance[0]
    assert 0.05 < distances[0] < distances[1:7].min()
    assert get_check(fr.ols("y ~ x", data), "influence").finding.startswith("Row 0 (")


def test_random_intercept_is_not_advised_for_a_link_with_a_boundary():
    rng, firms = np.random.default_rng(0), np.arange(300) % 15
    x = rng.uniform(size=300)
    data = pd.DataFrame({"x": x, "firm": firms, "y": rng.poisson(20 + x + firms % 4 * 4)})
    log_advice, identity_advice = (
        " ".join(get_check(fr.glm("y ~ x", data, "poisson", link), "clustering").advice)
        for link in ("log", "identity")
    )
    assert "(1 | firm)" in log_advice
    assert "cluster=" in identity_advice
    assert "(1 | firm)" not in identity_advice
