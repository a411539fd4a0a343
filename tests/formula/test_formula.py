"""Formula parsing, term expansion, error messages and size limits.

Expansions follow R's formula algebra. Property tests check that formulas round-trip through `str`,
and that arbitrary text either fits or raises `FormulaRegError`.
"""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_regression_data

import formulareg as fr
from formulareg.formula.editing import update_formula
from formulareg.formula.expansion import expand_formula
from formulareg.formula.parser import parse_formula


@pytest.mark.parametrize(
    ("formula", "expected_terms"),
    [
        ("a * b * c", "a + b + c + a:b + a:c + b:c + a:b:c"),
        ("(a + b + c)^2", "a + b + c + a:b + a:c + b:c"),
        ("(a + b + c)**2 - b:a", "a + b + c + a:c + b:c"),
        ("a / b / c", "a + a:b + a:b:c"),
        ("(a + b) / c", "a + b + a:b:c"),
        ("a + b %in% a", "a + b:a"),
        ("a:b + a + a:a", "a + a:b"),
        ("a - 1", "0 + a"),
        ("-1 + a", "0 + a"),
        ("0 + a + 1", "a"),
        ("a + -b", "a"),
        ("1", "1"),
        ("offset(b) + a", "a + offset(b)"),
        ('. - Q("p") + I(q**2)', "q + I(q ** 2)"),
        (".^2", "p + q + p:q"),
    ],
)
def test_terms_expand_as_in_r(formula, expected_terms):
    assert str(expand_formula(f"y ~ {formula}", ("p", "q"))) == f"y ~ {expected_terms}"


@pytest.mark.parametrize(
    ("update_template", "expected"),
    [
        (". ~ . + c", "y ~ a + b + c + a:b"),
        ("log(.) ~ . - a:b", "log(y) ~ a + b"),
        ("~ . - 1", "y ~ 0 + a + b + a:b"),
    ],
)
def test_update_substitutes_dot_and_expands_terms(update_template, expected):
    assert update_formula(expand_formula("y ~ a * b"), update_template) == expected


@pytest.mark.parametrize(
    ("marked_formula", "message"),
    [
        ("y ~ x + <x^2>", "I(x^2), or poly(x, 2)"),
        ("y ~ <log(x)^2>", "I(log(x)^2)"),
        ("y ~ x * <zz> + g", "Did you mean 'z'?"),
        ("y ~ <small>", "env="),
        ("y ~ x - <q>", "Unknown column 'q'"),
        ("y ~ <2>:x", "not a term"),
        ("y ~ (<x == 1 | z == 2>)", "write I(x == 1 | z == 2)"),
        ("y ~ <log(z - 1)>", "not finite in 2 rows"),
        ("y ~ scale(<log(z - 1)>)", "not finite in 2 rows"),
        ("y ~ <I(sqrt(z - 2) == 1)>", "not finite in 2 rows"),
        ("y ~ <poly(x %% 3, 3)>", "only 3 distinct values"),
        ("y ~ <poly(x, degre=2)>", "Did you mean 'degree'?"),
        ("y ~ <lgo(x)>", "Did you mean 'log'?"),
        ("y ~ <__import__('os')>", "Unknown function"),
        ("y ~ I(<x.__class__>)", "Unknown column"),
        ("y ~ <log(g)>", "is categorical"),
        ("y ~ <C(g, ref='bb')>", "Did you mean 'b'?"),
        ("y ~ <C(g, levels=['a', 'b'])>", "does not list"),
        ("y ~ <cut(x, c(0, 4))>", "outside the intervals"),
        ("y ~ <max(x, 3)>", "pmax"),
        ("y ~ <C(x)>", "different level in every row"),
        ("y ~ x:<offset(z)>", "cannot be in an interaction"),
        ("y ~ x + <y>", "cannot also be a predictor"),
        ("y ~ x <z>", "operator may be missing"),
        ("y ~ x + (<1 | g>)", "specifies a mixed model"),
        ("y ~ x <~> z", "Instruments come last"),
        ("y ~ x + <$>", "backticks"),
        ("<g> ~ x", "g is categorical"),
    ],
)
def test_error_message_underlines_offending_span(small, marked_formula, message):
    """In `marked_formula`, `<` and `>` enclose the span that the carets must underline."""
    start, stop = marked_formula.index("<"), marked_formula.index(">") - 1
    with pytest.raises(fr.FormulaRegError) as exc_info:
        fr.ols(marked_formula.replace("<", "").replace(">", ""), small)
    assert message in str(exc_info.value)
    assert " " * (4 + start) + "^" * (stop - start) in str(exc_info.value).splitlines()


def test_term_count_depth_and_length_limits_raise():
    with pytest.raises(fr.FormulaError, match="limit is 200,000"):
        expand_formula("y ~ .^9", tuple(f"x{i}" for i in range(60)))
    for nested_expression in ("(" * 5000 + "x" + ")" * 5000, "-" * 5000 + "x", "x^" * 5000 + "x"):
        with pytest.raises(fr.FormulaError, match="more than 100 levels"):
            parse_formula(f"y ~ {nested_expression}")
    with pytest.raises(fr.FormulaError, match="characters"):
        parse_formula("y ~ x" + " + x" * 300_000)


def test_formula_with_5000_terms_builds_design():
    names = [f"x{i}" for i in range(5000)]
    data = {name: [1.0, 2.0] for name in names}
    sum_expression = " + ".join(names)
    _, x = fr.design_matrices(f"~ {sum_expression} + I({sum_expression})", data)
    assert x.shape == (2, 5002)
    assert x.iloc[:, -1].tolist() == [5000, 10_000]


_ATOMS = "x z g h y w . 0 1 2 3.5 1e400 'a' `x` TRUE NULL Sum c() [1,2] आय Q('z')"
_FUNCTION_NAMES = (
    "I C log poly scale cut bs ns cr cc rbf wavelet mean offset c ifelse round Treatment quantile"
)
_OPERATORS = ["+", "-", "*", "/", ":", "^", "**", "%in%", "%%", "&", "|", "||"]
_KEYWORDS = ["", "", "", "df=", "degree=", "knots=", "ref=", "levels=", "raw=", "width=", "labels="]


def _build_compound_strategy(operand_strategy):
    arguments = st.lists(
        st.tuples(st.sampled_from(_KEYWORDS), operand_strategy).map("".join), max_size=2
    )
    return st.one_of(
        st.tuples(operand_strategy, st.sampled_from(_OPERATORS), operand_strategy).map(" ".join),
        st.tuples(operand_strategy, operand_strategy).map(lambda pair: f"({pair[0]} >= {pair[1]})"),
        operand_strategy.map(lambda text: f"(-{text})"),
        st.tuples(st.sampled_from(_FUNCTION_NAMES.split()), operand_strategy, arguments).map(
            lambda call_parts: f"{call_parts[0]}({', '.join([call_parts[1], *call_parts[2]])})"
        ),
    )


expression_strategy = st.recursive(
    st.sampled_from(_ATOMS.split()), _build_compound_strategy, max_leaves=6
)
_DATA = make_regression_data(40)


@given(expression_strategy, expression_strategy)
def test_formula_round_trips_through_str(lhs, rhs):
    try:
        formula = parse_formula(f"{lhs}~{rhs}")
    except fr.FormulaError as error:
        assert "repeated" in str(error) or "one fixed-effects part" in str(error)
    else:
        assert parse_formula(str(formula)) == formula


@settings(max_examples=400)
@given(
    st.one_of(st.text(), st.text("xy~|+-*:^(), 12.`'"), expression_strategy.map("y ~ {}".format))
)
def test_arbitrary_text_fits_or_raises_formulareg_error(text):
    with suppress(fr.FormulaRegError):
        assert fr.ols(text, _DATA).nobs == 40
