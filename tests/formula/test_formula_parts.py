"""Random-effects terms and the instrument part: parsing, expansion, editing and errors."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import formulareg as fr
from formulareg.formula import editing
from formulareg.formula.editing import update_formula
from formulareg.formula.expansion import expand_formula
from formulareg.formula.parser import parse_expression, parse_formula
from formulareg.formula.shifts import ShiftRewriter


def expand_all(source, dot_columns=()):
    return expand_formula(source, dot_columns, allow_unencoded_terms=True)


def list_labels(terms):
    return [":".join(node.text for node in term) for term in terms]


def list_covariance_blocks(terms):
    """Return `effects | group` for each independent block, as `findbars` writes them."""
    blocks = []
    for effect in terms.random_effects:
        group = ":".join(node.text for node in reversed(effect.grouping_variables))
        slopes = list_labels(effect.terms)
        if effect.is_correlated:
            sides = [" + ".join(["0"] * (not effect.intercept) + slopes) or "1"]
        else:
            sides = ["1"] * effect.intercept + [f"0 + {slope}" for slope in slopes]
        blocks += [f"{side} | {group}" for side in sides]
    return blocks


# The expected values are the output of `reformulas::findbars` in R.
@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("(1|g)", ["1 | g"]),
        ("((1|g))", ["1 | g"]),
        ("(x|g)", ["x | g"]),
        ("(0+x|g)", ["0 + x | g"]),
        ("(1||g)", ["1 | g"]),
        ("(x||g)", ["1 | g", "0 + x | g"]),
        ("(x+z-1||g)", ["0 + x | g", "0 + z | g"]),
        ("(x*z||g)", ["1 | g", "0 + x | g", "0 + z | g", "0 + x:z | g"]),
        ("(1|a/b)", ["1 | b:a", "1 | a"]),
        ("(1|a/b/c)", ["1 | c:b:a", "1 | b:a", "1 | a"]),
        ("(1|(a+b)/c)", ["1 | c:b:a", "1 | b", "1 | a"]),
        ("(x||a/b)", ["1 | b:a", "1 | a", "0 + x | b:a", "0 + x | a"]),
        ("(1|a+b)", ["1 | a", "1 | b"]),
        ("(1|factor(g))", ["1 | factor(g)"]),
        ("(1|g)+(0+x|g)", ["1 | g", "0 + x | g"]),
    ],
)
def test_random_effects_expand_as_in_lme4(term, expected):
    terms = expand_all(f"y ~ {term} + w")
    assert sorted(list_covariance_blocks(terms)) == sorted(expected)
    assert terms.intercept
    assert list(map(terms.format_term, terms.terms)) == ["w"]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("y ~ (1|a:b) + (1|`b`:a)", "y ~ (1 | a:b)"),
        ("y ~ (1|a/b) + x - 1", "y ~ 0 + x + (1 | a) + (1 | a:b)"),
        ("y ~ 1|d~z", "y ~ 1 | d ~ z"),
        ("y ~ x|f^t|d*x-x~z:x+z", "y ~ x | f:t | d + d:x ~ z + z:x"),
        ("y ~ . + (x|g)", "y ~ x + d + z + (x | g)"),
        ("y ~ . | d ~ log(z)", "y ~ x + g | d ~ log(z)"),
        ("y ~ . + I((x|g))", "y ~ x + g + d + z + I((x | g))"),
    ],
)
def test_expanded_formula_lists_every_part(formula, expected):
    assert str(expand_all(formula, ("x", "g", "d", "z"))) == expected


def test_instrument_part_is_separate_from_predictors_and_fixed_effects():
    terms = expand_all("y ~ x | firm + year | d1 + d2 ~ z1 + z2 + z3")
    assert list(map(terms.format_term, terms.terms)) == ["d1", "d2", "x"]
    assert terms.absorbed_effect_labels == ["firm", "year"]
    assert terms.format_instrument_sides() == ("d1 + d2", "z1 + z2 + z3")


def test_exogenous_margin_of_a_product_stays_exogenous():
    assert str(expand_all("y ~ x | d * x ~ z * x")) == "y ~ x | d + d:x ~ z + z:x"


def test_single_and_double_bar_are_distinct_tokens_and_both_logical_or(small):
    assert parse_expression("a | b || c").predictors.bars == ("|", "||")
    _, x = fr.design_matrices("~ 0 + I(1*(x>6||z>4)) + I(1*(x>6|z>4))", small)
    assert list(x) == ["I(1 * (x > 6 || z > 4))", "I(1 * (x > 6 | z > 4))"]
    np.testing.assert_array_equal(x.T, [(small.x > 6) | (small.z > 4)] * 2)
    assert fr.ols("y ~ x", small, subset="x > 6 || z > 4").nobs == 4


def test_double_bar_before_fixed_effects_parses_for_saved_models():
    assert parse_formula("y ~ x || g").absorbed_effects.text == "g"


@pytest.mark.parametrize(
    ("marked_formula", "message"),
    [
        ("y ~ x:(<1 | g>)", "cannot be in an interaction"),
        ("y ~ (x + (<1 | g>))^2", "cannot be in an interaction"),
        ("y ~ (<1 | a | b>)", "only one | or ||"),
        ("y ~ (<0> | g)", "Only random effects"),
        ("y ~ (<.> | g)", "Only random effects"),
        ("y ~ ((<1 | a>) | g)", "Only random effects"),
        ("y ~ (x | <1>)", "Only grouping variables"),
        ("y ~ (<y> | g)", "response cannot be among"),
        ("y ~ x | (<1 | g>)", "factors of fixed effects"),
        ("y ~ x <||> g", "cannot separate"),
        ("y ~ x | g <||> d ~ z", "cannot separate"),
        ("y ~ x | a | <b>", "one fixed-effects part"),
        ("y ~ x | d ~ z | <e ~ w>", "one instrument part"),
        ("y ~ x | d ~ z | <g>", "must come last"),
        ("y ~ x | g | (d <~> z)", "Instruments come last"),
        ("y ~ x | <|> d ~ z", "can be empty"),
        ("y ~ <|> d ~ z", "can be empty"),
        ("y ~ x | <~> z", "Instruments come last"),
        ("y ~ x | d ~< >", "is incomplete"),
        ("y ~ x | <1> ~ z", "Only endogenous regressors"),
        ("y ~ x | d ~ <z - z>", "Only instruments"),
        ("y ~ x | d ~ <offset(z)>", "Only instruments"),
        ("y ~ x | d ~ <0 + z>", "no intercept to remove"),
        ("y ~ x | d ~ <y>", "response cannot be among"),
        ("y ~ x + d | <d> ~ z", "d is an exogenous predictor"),
        ("y ~ x | d ~ z + <x>", "x is an exogenous predictor"),
        ("y ~ x * w | d ~ <x * w>", "All of the instruments"),
        ("y ~ x | <d> ~ d + z", "cannot also be an instrument"),
    ],
)
def test_malformed_part_raises_with_carets(marked_formula, message):
    """In `marked_formula`, `<` and `>` enclose the span that the carets must underline."""
    start, stop = marked_formula.index("<"), marked_formula.index(">") - 1
    with pytest.raises(fr.FormulaError) as exc_info:
        expand_all(marked_formula.replace("<", "").replace(">", ""))
    assert message in str(exc_info.value)
    assert " " * (4 + start) + "^" * (stop - start) in str(exc_info.value).splitlines()


@pytest.mark.parametrize(
    ("formula", "message"),
    [("y ~ x + (1 | g)", "random-effects term"), ("y ~ 1 | x ~ z", "instrument part")],
)
def test_design_matrices_rejects_unencoded_terms(small, formula, message):
    with pytest.raises(fr.FormulaError, match=rf"(?s){message}.*\^{{5}}"):
        fr.design_matrices(formula, small)


@pytest.mark.parametrize(
    ("update_text", "expected"),
    [
        (". ~ . + w", "y ~ x + w + (1 | a) + (1 | a:b) | f | d ~ z"),
        ("~ . - (1 | b:a)", "y ~ x + (1 | a) | f | d ~ z"),
        (". ~ . | . + t", "y ~ x + (1 | a) + (1 | a:b) | f + t | d ~ z"),
        (". ~ . | . ~ . + w", "y ~ x + (1 | a) + (1 | a:b) | f | d ~ z + w"),
        (". ~ w | 1 | e ~ .", "y ~ w | e ~ z"),
    ],
)
def test_update_keeps_parts_that_it_does_not_replace(update_text, expected):
    assert update_formula(expand_all("y ~ x + (1 | a/b) | f | d ~ z"), update_text) == expected


def test_edits_keep_every_part():
    suffix = "(x || g) | f | d ~ z"
    terms = expand_all(f"y ~ x + w + {suffix}")
    x, w = terms.exogenous_terms
    assert editing.drop_terms(terms, [w], ()) == f"y ~ x + {suffix}"
    assert editing.restrict_terms(terms, terms, [x], ()) == f"y ~ x + {suffix}"
    assert editing.replace_response(terms, "v") == f"v ~ x + w + {suffix}"
    assert editing.replace_with_smooths(terms, ["w"]) == f"y ~ x + s(w) + {suffix}"
    assert editing.add_terms(terms, ["v"]) == "y ~ x + w + (x || g) + v | f | d ~ z"


def test_lags_are_rewritten_in_every_part():
    terms = expand_all("y ~ (lag(x) | lag(g)) | lag(d) ~ lead(z)")
    rewriter = ShiftRewriter(terms.formula, "xgdz", lambda node: node.value)
    _, *nodes = rewriter.rewrite_terms(terms).nodes
    assert {node.children[0].name for node in nodes} == {"lag(x)", "lag(g)", "lag(d)", "lead(z)"}


def build_sum_strategy(operands):
    return st.lists(operands, min_size=1, max_size=3).map(" + ".join)


def build_terms_strategy(*terms):
    return build_sum_strategy(st.sampled_from(terms))


random_term_strategy = st.builds(
    "({}{}{})".format,
    build_terms_strategy("1", "x", "0 + w", "x*w", "log(x)"),
    st.sampled_from(["|", "||"]),
    build_terms_strategy("g", "a/b", "b:a", "`g`"),
)
formula_strategy = st.builds(
    "y~{}{}{}".format,
    build_sum_strategy(
        st.sampled_from(["x", "x:w", "I(x || w)", "offset(w)"]) | random_term_strategy
    ),
    st.just("") | build_terms_strategy("f", "f^t").map("|{}".format),
    st.just("")
    | st.builds(
        "|{}~{}".format, build_terms_strategy("d", "d:x", "e"), build_terms_strategy("z", "z*v")
    ),
)


@given(formula_strategy)
def test_multipart_formula_round_trips_through_str_and_update(source):
    formula, terms = parse_formula(source), expand_all(source)
    assert parse_formula(str(formula)) == formula
    assert bool(terms.endogenous_terms) == (source.count("~") == 2)
    for text in (str(terms), update_formula(terms, ". ~ .")):
        restored = expand_all(text)
        assert restored.terms == terms.terms
        assert set(restored.random_effects) == set(terms.random_effects)
        assert restored.absorbed_effects == terms.absorbed_effects
        assert restored.endogenous_terms == terms.endogenous_terms
        assert restored.instrument_terms == terms.instrument_terms
