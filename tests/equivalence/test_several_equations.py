"""Ordinal, multinomial and hurdle models equal the simpler models that they contain."""

import numpy as np
import pytest
from cases import draw_case, draw_choice
from operations import ModelVariant, compare_variants
from scipy import special
from statsmodels.discrete.truncated_model import TruncatedLFNegativeBinomialP, TruncatedLFPoisson
from support import assert_close

import formulareg as fr

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::formulareg.FormulaRegWarning")]


@pytest.fixture(params=range(6))
def rng(request):
    return np.random.default_rng([request.param, *request.node.originalname.encode()])


def draw_family_case(rng, family):
    return draw_case(
        rng,
        lambda solver, settings: (
            solver == "glm" and settings.get("family") == family and "link" in settings
        ),
    )


@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
def test_two_categories_give_the_binomial_fit(rng, family):
    case = draw_family_case(rng, family)
    case = case.replace(data=case.data.assign(y=1 * (case.data.y > 1)), settings={"family": family})
    fit, expected = case.fit(), case.replace(settings={"family": "binomial"}).fit()
    new_data = case.data.dropna()
    assert_close(fit.predict(new_data)[1], expected.predict(new_data), 1e-6, 1e-7)
    slopes = expected.coef_table().iloc[int(family == "ordinal") :]
    assert_close(fit.coef_table()["coef"], slopes["coef"], 1e-6, 1e-7)
    if expected.solution.separation is None:  # otherwise only the binomial drops rows from HC1's n
        assert_close(fit.coef_table(), slopes, 1e-5, 1e-7)
        assert_close(fit.anova(2), expected.anova(2)[["df", "chi2", "pvalue"]], 1e-5, 1e-7)
        actual = fit.predict(new_data, interval="confidence").xs(1, axis=1, level=1)
        assert_close(actual, expected.predict(new_data, interval="confidence"), 1e-5)
    metrics = ["deviance", "log_loss", "brier"]
    assert_close(fit.score(new_data)[metrics], expected.score(new_data)[metrics], 1e-6)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_threshold_of_two_categories_is_the_intercept_of_the_lower_one(link):
    data = fr.read("MASS::birthwt")
    fit = fr.glm("low ~ age + smoke", data, "ordinal", link)
    expected = fr.glm("I(1 - low) ~ age + smoke", data, "binomial", link)
    assert_close([*fit.thresholds, *-fit.params], expected.params, 1e-6)


def test_reference_level_changes_no_probability(rng):
    case = draw_family_case(rng, "multinomial")
    fit, other = case.fit(), case.replace(response="factor(y, levels=[2, 0, 1, 3])").fit()
    new_data = case.data.dropna()[:25]
    expected = fit.predict(new_data, interval="confidence")
    actual = other.predict(new_data, interval="confidence")
    assert list(other.params) == [0, 1, 3]
    assert_close(actual[expected.columns], expected, 1e-5, 1e-7)
    variants = (ModelVariant(item, case.data, new_data) for item in (fit, other))
    by_level = "params bse slopes contrasts means pairs dunnett predict confidence unseen bootstrap"
    assert not compare_variants(*variants, by_level.split())


def test_reversed_levels_negate_a_symmetric_ordinal_model(rng):
    case = draw_family_case(rng, "ordinal")
    case = case.replace(
        settings={"family": "ordinal", "link": draw_choice(rng, ["logit", "probit"])}, offset=""
    )
    fit, other = case.fit(), case.replace(response="I(-y)").fit()
    assert_close(other.params, -fit.params, 1e-6, 1e-8)
    assert_close(other.bse, fit.bse, 1e-5)
    assert_close(other.thresholds, -fit.thresholds[::-1], 1e-6, 1e-8)


@pytest.mark.parametrize(
    "family, model_class",
    [("poisson", TruncatedLFPoisson), ("negative_binomial", TruncatedLFNegativeBinomialP)],
)
@pytest.mark.filterwarnings("ignore")
def test_hurdle_equals_its_two_separate_fits(family, model_class):
    data = fr.read("pscl::bioChemists")
    fit = fr.glm("art ~ kid5 + ment", data, family, hurdle="~ phd + fem")
    zero_fit, positive = fr.glm("I(art > 0) ~ phd + fem", data, "binomial"), data[data.art > 0]
    columns = np.c_[np.ones(len(positive)), positive[["kid5", "ment"]]]
    count_fit = model_class(positive.art.to_numpy(), columns).fit(method="newton", disp=0)
    assert_close(fit.params, [*count_fit.params[:3], *zero_fit.params], 1e-5)
    assert_close(fit.bse, [*count_fit.bse[:3], *zero_fit.bse], 1e-4)
    assert_close(fit.llf, count_fit.llf + zero_fit.llf)
    assert_close(special.expit(fit.predict(scale="link")["zero"]), zero_fit.fittedvalues, 1e-7)
