"""Every script in examples/ runs and saves a figure. Some also get checks of their results."""

import runpy

import pytest
from support import ROOT, assert_close

SCRIPTS = sorted((ROOT / "examples").glob("*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.name)
def test_example_script_runs_and_saves_figure(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = runpy.run_path(str(path), run_name="__main__")
    assert list(tmp_path.glob("*.png"))
    if path.stem == "house_prices":
        train, test, lasso = namespace["train"], namespace["test"], namespace["lasso"]
        assert lasso.nobs == len(train)
        assert set(test.Neighborhood) - set(train.Neighborhood)
        assert lasso.predict(test, unseen="average", scale="original").between(3e4, 8e5).all()
    if path.stem == "marketing_mix":
        assert namespace["tv_decay"] == 0.7
        assert_close(namespace["fit"].params.iloc[1:4], [30, 15, 0], atol=2)
    if path.stem == "housing_satisfaction":
        # R: AIC of MASS::polr and nnet::multinom, each of Sat ~ Infl + Type + Cont, weights = Freq
        assert_close(
            [fit.aic for fit in namespace["fits"].values()], [3495.149, 3498.084], atol=1e-3
        )
    if path.stem == "doctor_visits":
        # R: logLik of glm, MASS::glm.nb, and pscl's hurdle and zeroinfl with dist = "negbin"
        expected = [-17971.613, -12170.554, -12090.072, -12090.722]
        assert_close([fit.llf for fit in namespace["fits"].values()], expected, atol=1e-2)
    if path.stem == "wavelets":
        assert namespace["mse_by_model"]["wavelets"] < namespace["mse_by_model"]["polynomial"] / 5


def test_duncan_example_finds_minister_and_conductor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = runpy.run_path(str(ROOT / "examples/duncan.py"), run_name="__main__")
    assert namespace["influential_labels"] == ["minister", "conductor"]
    # R: coef(lm(prestige ~ income + education, carData::Duncan, subset = -c(6, 16)))
    assert_close(namespace["reduced_fit"].params, [-6.4089855975, 0.8673986135, 0.3322407914])
