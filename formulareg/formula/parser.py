"""Parsing of formulas, expressions and hypotheses by the grammar in `grammar/formula.lark`."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import cache_from_source
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lark import Lark, Token, Transformer, UnexpectedInput, UnexpectedToken

from formulareg.errors import FormulaError
from formulareg.formula.tree import (
    Call,
    Chain,
    Disjunction,
    Dot,
    Formula,
    InstrumentPart,
    Literal,
    Name,
    Node,
    Parenthesized,
    Span,
    Subscript,
    Unary,
    build_span_error,
    format_call,
    quote_name,
)

if TYPE_CHECKING:
    from formulaic import Formula as FormulaicFormula
    from formulaic.parser.types import Factor as FormulaicFactor

MAX_LENGTH = 1_000_000
MAX_NESTING = 100

_UNSPACED_OPERATORS = (":", "^")
_OPERAND_TOKEN_TYPES = ("NAME", "NUMBER", "QUOTED_NAME", "STRING", "DOT")
_OPERATOR_ALIASES = {"**": "^", "&&": "&"}
_INSTRUMENTS_HINT = "Instruments come last, as in y ~ x | firm | d1 + d2 ~ z1 + z2."
_SUBSCRIPT_MESSAGE = (
    "Square brackets after a name give a fixed effect its slopes, as in y ~ x | state[year]."
)
_OPERATOR_HINTS = {
    "~": _INSTRUMENTS_HINT,
    **dict.fromkeys(("|", "||"), "Neither side of | can be empty."),
    "=": "To test for equality, write ==.",
    "and": "For a logical and, write &.",
    "or": "For a logical or, write |.",
    **dict.fromkeys(("in", "not"), 'Write g in ["a", "b"], or g not in ["a", "b"].'),
}

# The two sides of a hypothesis. The right side is None if it was omitted.
Equation = tuple[Node, Node | None]
# The value of a grammar symbol: a token, a node, a tuple or list of them, or None if omitted. The
# grammar determines which, by rule and position.
type _RuleValue = Any


def convert_formulaic_formula[T](formula: T) -> T | str:
    """Convert a formulaic formula object to formula text; return any other value unchanged.

    Raise `FormulaError` if it has several responses or several right-hand parts.
    """
    if not type(formula).__module__.startswith("formulaic"):
        return formula
    return _format_formulaic_formula(formula)


def _format_formulaic_formula(formula: FormulaicFormula) -> str:
    lhs, rhs = (formula.lhs, formula.rhs) if hasattr(formula, "rhs") else ((), formula)
    if isinstance(rhs, tuple) or len(lhs) > 1:
        raise FormulaError("A formulaic formula must have one response and one right-hand side.")
    terms = [":".join(map(_format_formulaic_factor, term.factors)) for term in rhs]
    if "1" not in terms:
        terms.insert(0, "0")
    elif len(terms) > 1:
        terms.remove("1")
    response = "".join(_format_formulaic_factor(factor) for term in lhs for factor in term.factors)
    return f"{response} ~ {' + '.join(terms)}".lstrip()


def _format_formulaic_factor(factor: FormulaicFactor) -> str:
    text: str = factor.expr
    if factor.eval_method.value == "lookup":
        return quote_name(text)
    is_arithmetic = text != "1" and not isinstance(parse_formula(f"~ {text}").predictors, Call)
    return f"I({text})" if is_arithmetic else text


def parse_formula(source: str) -> Formula:
    """Parse `response ~ predictors | fixed_effects | endogenous ~ instruments`.

    Only `~ predictors` is required. `source` is normalized to Unicode NFC, and results are cached.
    Raise `FormulaError` if it is not a string, has a syntax error, or exceeds `MAX_LENGTH` or
    `MAX_NESTING`.
    """
    if not isinstance(source, str):
        raise FormulaError(
            f"formula must be a string, such as 'y ~ x', not {type(source).__name__}."
        )
    return _parse_normalized_formula(unicodedata.normalize("NFC", source))


@lru_cache(maxsize=256)
def _parse_normalized_formula(source: str) -> Formula:
    response, _, predictors, *parts = _run_parser(source, "formula")
    absorbed_effects = instrument_part = None
    for _, node in parts:
        if instrument_part:
            message = "A formula can have only one instrument part, which must come last."
            raise build_span_error(message, source, node.span, _INSTRUMENTS_HINT)
        if isinstance(node, InstrumentPart):
            instrument_part = node
        elif absorbed_effects:
            hint = f"Join fixed effects with +, as in y ~ x | firm + year. {_INSTRUMENTS_HINT}"
            raise build_span_error(
                "A formula can have only one fixed-effects part.", source, node.span, hint
            )
        else:
            absorbed_effects = node
    double_bars = [Node("||", _get_span(bar), ()) for bar, _ in parts if bar == "||"]
    if "[" in source:
        calls = (node for node in _iter_all([absorbed_effects]) if isinstance(node, Call))
        arguments = [argument for call in calls for argument in call.children]
        _check_no_subscripts([response, predictors, instrument_part, *arguments], source)
    return Formula(
        source, response, predictors, absorbed_effects, instrument_part, *double_bars[:1]
    )


def _iter_all(roots: Iterable[Node | None]) -> Iterator[Node]:
    return (node for root in roots if root for node in root.iter_nodes())


def _check_no_subscripts(roots: Iterable[Node | None], source: str) -> None:
    for node in _iter_all(roots):
        if isinstance(node, Subscript):
            raise build_span_error(f"Unexpected '['. {_SUBSCRIPT_MESSAGE}", source, node.span)


@lru_cache(maxsize=256)
def parse_expression(source: str) -> Formula:
    """Parse a single expression, and return it as the `predictors` of a one-sided `Formula`."""
    source = unicodedata.normalize("NFC", source)
    expression = _run_parser(source, "condition")
    _check_no_subscripts([expression], source)
    return Formula(source, None, expression)


def parse_hypotheses(source: str) -> list[Equation]:
    """Parse comma-separated equations, such as `a = b, c`, into `(lhs, rhs)` pairs."""
    source = unicodedata.normalize("NFC", source)
    equations = list(_run_parser(source, "hypotheses"))
    _check_no_subscripts((side for equation in equations for side in equation), source)
    return equations


def iter_tokens(source: str) -> Iterator[Token]:
    """Yield the tokens of `source`, including whitespace, up to the first lexical error."""
    with suppress(UnexpectedInput):
        yield from _load_formula_parser().lex(source, dont_ignore=True)


def _run_parser(source: str, start_rule: str) -> _RuleValue:
    """Return the `_FormulaTreeBuilder` result for `start_rule`, or raise `FormulaError`."""
    if len(source) > MAX_LENGTH:
        raise FormulaError(
            f"The formula has {len(source):,} characters; the limit is {MAX_LENGTH:,}."
        )
    try:
        return _load_formula_parser().parse(source, start=start_rule)
    except UnexpectedInput as error:
        raise _build_syntax_error(error, source, start_rule) from None
    except _MalformedNodeError as error:
        raise build_span_error(error.args[0], source, error.args[1]) from None


def build_parser(grammar_name: str, start_rules: list[str], **options: object) -> Lark:
    """Build an LALR parser for `grammar/<grammar_name>.lark`, passing `options` to `Lark`.

    The parse tables are slow to compute, so they are cached next to this module's bytecode, in a
    file named after the first of `start_rules`.
    """
    package_directory = Path(__file__).parents[1]
    # `grammar/` is inside the package in a wheel, and a sibling of the package in a checkout.
    root_directory = (
        package_directory if (package_directory / "grammar").is_dir() else package_directory.parent
    )
    grammar = (root_directory / "grammar" / f"{grammar_name}.lark").read_text(encoding="utf-8")
    cache_path = Path(cache_from_source(__file__)).with_suffix(f".{start_rules[0]}.tables")
    return Lark(grammar, parser="lalr", start=start_rules, cache=str(cache_path), **options)


@cache
def _load_formula_parser() -> Lark:
    start_rules = ["formula", "condition", "hypotheses"]
    return build_parser("formula", start_rules, lexer="basic", transformer=_FormulaTreeBuilder())


def _build_syntax_error(error: UnexpectedInput, source: str, start_rule: str) -> FormulaError:
    """Convert a Lark error to a `FormulaError` with carets and, where possible, a hint."""
    position = error.pos_in_stream or 0
    if not isinstance(error, UnexpectedToken):
        if source[position] in "`\"'":
            return build_span_error(
                "This quotation mark is not closed, or encloses an empty name.",
                source,
                (position, position + 1),
            )
        hint = "Enclose a column name with special characters in backticks: `price ($)`."
        return build_span_error(
            f"Unexpected {source[position]!r}.", source, (position, position + 1), hint
        )
    token, hint = error.token, ""
    if start_rule == "formula" and "~" not in source:
        hint = "A formula has the form: response ~ predictors"
    if token.type == "$END":
        end = len(source.rstrip())
        is_unclosed = source.count("(") > source.count(")")
        message = (
            "A closing parenthesis is missing." if is_unclosed else "The expression is incomplete."
        )
        return build_span_error(message, source, (end, end + 1), hint)
    hint = hint or _OPERATOR_HINTS.get(str(token), "")
    if not hint and token.type in _OPERAND_TOKEN_TYPES:
        hint = "An operator may be missing. Enclose a name with spaces in backticks: `unit price`."
    return build_span_error(f"Unexpected {str(token)[:40]!r}.", source, _get_span(token), hint)


class _MalformedNodeError(Exception):
    """Carries `(message, span)` out of the tree builder, which has no access to the source."""


def _get_span(first: Token | Node, last: Token | Node | None = None) -> Span:
    last = first if last is None else last
    start = first.span[0] if isinstance(first, Node) else first.start_pos
    end = last.span[1] if isinstance(last, Node) else last.end_pos
    return start or 0, end or 0


def _format_operator(operator: str) -> str:
    return operator if operator in _UNSPACED_OPERATORS else f" {operator} "


def _validate_nesting(node: Node) -> Node:
    """Return `node`, or raise `_MalformedNodeError` if it is nested beyond `MAX_NESTING`.

    Nodes are checked as they are built, before the tree is deep enough to overflow the stack.
    """
    if len(node.text) > MAX_NESTING and _is_deeper_than(node, MAX_NESTING):
        raise _MalformedNodeError(
            f"The formula has more than {MAX_NESTING} levels of nesting.", node.span
        )
    return node


def _is_deeper_than(node: Node, max_depth: int) -> bool:
    # Each level adds at least one character, so a child with shorter text cannot be too deep.
    return max_depth == 0 or any(
        _is_deeper_than(child, max_depth - 1)
        for child in node.children
        if len(child.text) >= max_depth
    )


class _FormulaTreeBuilder(Transformer[Token, _RuleValue]):
    """Builds the expression tree. Lark calls the method named after each grammar rule or alias."""

    def formula(self, children: list[_RuleValue]) -> list[_RuleValue]:
        return children

    def fixed_effects_part(self, children: list[_RuleValue]) -> tuple[Token, Node]:
        """Return the `|` token and the expression of the fixed effects that follows it."""
        return children[0], children[1]

    def instrument_part(self, children: list[_RuleValue]) -> tuple[Token, Node]:
        """Return the `|` token and the `InstrumentPart` for `endogenous ~ instruments`."""
        bar, endogenous, _, instruments = children
        text = f"{endogenous.text} ~ {instruments.text}"
        span = _get_span(endogenous, instruments)
        return bar, InstrumentPart(text, span, (endogenous, instruments))

    def condition(self, children: list[Node]) -> Node:
        return children[0]

    def hypotheses(self, children: list[Equation]) -> list[Equation]:
        return children

    def equation(self, children: list[_RuleValue]) -> Equation:
        lhs, rhs = children
        if rhs is None and isinstance(lhs, Chain) and lhs.operators == ("==",):
            return lhs.children[0], lhs.children[1]
        return lhs, rhs

    def chain(self, children: list[_RuleValue]) -> Node:
        children[1::2] = [" ".join(token.split()) for token in children[1::2]]  # as in `not  in`
        text = "".join(
            child.text if isinstance(child, Node) else _format_operator(child) for child in children
        )
        operators = tuple(_OPERATOR_ALIASES.get(token, str(token)) for token in children[1::2])
        return _validate_nesting(
            Chain(text, _get_span(children[0], children[-1]), tuple(children[::2]), operators)
        )

    def disjunction(self, children: list[_RuleValue]) -> Node:
        chain, bars = self.chain(children), tuple(map(str, children[1::2]))
        return Disjunction(chain.text, chain.span, chain.children, ("|",) * len(bars), bars)

    def unary(self, children: list[_RuleValue]) -> Node:
        operator, operand = children
        return _validate_nesting(
            Unary(operator + operand.text, _get_span(*children), (operand,), str(operator))
        )

    def number(self, children: list[Token]) -> Node:
        text = str(children[0])
        value = int(text) if text.isdigit() and len(text) <= 20 else float(text)
        return Literal(text, _get_span(*children), (), value)

    def string(self, children: list[Token]) -> Node:
        text = str(children[0])
        return Literal(text, _get_span(*children), (), re.sub(r"""\\(["'\\])""", r"\1", text[1:-1]))

    def name(self, children: list[Token]) -> Node:
        return Name(str(children[0]), _get_span(*children), (), str(children[0]))

    def quoted_name(self, children: list[Token]) -> Node:
        return Name(
            str(children[0]), _get_span(*children), (), children[0][1:-1].replace("``", "`")
        )

    def dot(self, children: list[Token]) -> Node:
        return Dot(".", _get_span(*children), ())

    def group(self, children: list[_RuleValue]) -> Node:
        return _validate_nesting(
            Parenthesized(
                f"({children[1].text})", _get_span(children[0], children[2]), (children[1],)
            )
        )

    def keyword(self, children: list[_RuleValue]) -> tuple[str, Node]:
        """Return the name and the value expression of a keyword argument."""
        return str(children[0]), children[1]

    def vector(self, children: list[_RuleValue]) -> Node:
        items = tuple(child for child in children[1:-1] if child is not None)
        text = f"[{', '.join(item.text for item in items)}]"
        return _validate_nesting(
            Call(text, _get_span(children[0], children[-1]), items, "c", (None,) * len(items))
        )

    def subscript(self, children: list[_RuleValue]) -> Node:
        factor, _, *items, bracket = children
        text = f"{factor.text}[{', '.join(item.text for item in items)}]"
        span = _get_span(factor, bracket)
        has_intercept = not (len(items) == 1 and items[0].text.startswith("["))
        nodes = (factor, *(items if has_intercept else items[0].children))
        if not nodes[1:] or isinstance(factor, Subscript) or not isinstance(factor, Name | Call):
            raise _MalformedNodeError(_SUBSCRIPT_MESSAGE, span)
        keywords = (None,) * len(nodes)
        return _validate_nesting(Subscript(text, span, nodes, "[", keywords, has_intercept))

    def call(self, children: list[_RuleValue]) -> Node:
        package, *children = children  # an R prefix such as `splines::`, kept only in the text
        function, span = str(children[0]), _get_span(package or children[0], children[-1])
        pairs = [
            (None, child) if isinstance(child, Node) else child for child in children[2:-1] if child
        ]
        keywords = tuple(keyword for keyword, _ in pairs)
        arguments = tuple(argument for _, argument in pairs)
        explicit_keywords = [keyword for keyword in keywords if keyword]
        if len(set(explicit_keywords)) < len(explicit_keywords):
            raise _MalformedNodeError(
                f"A keyword argument is repeated in this call of {function}.", span
            )
        text = format_call(f"{package or ''}{function}", keywords, arguments)
        if function != "Q":
            return _validate_nesting(Call(text, span, arguments, function, keywords))
        # Q("name") is patsy's syntax for a quoted column name.
        match arguments:
            case [Literal(value=str(name))]:
                return Name(text, span, (), name)
        raise _MalformedNodeError('Q takes one column name in quotes: Q("unit price").', span)
