"""The expression tree of a formula, name quoting, and errors that point into the source text."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import override

lazy from wcwidth import wcswidth

from formulareg.errors import FormulaError
from formulareg.messages import escape_control_characters

Span = tuple[int, int]  # start and exclusive end, as character offsets into the source

MEMBERSHIP_OPERATORS = ("%in%", "in", "not in")
_IDENTIFIER_PATTERN = re.compile(r"(?:[^\W\d]|\.(?=[A-Za-z_]))[\w.]*")
_ERROR_CONTEXT_CHARS = 60  # characters shown on each side of the carets


@dataclass(frozen=True)
class Node:
    """An immutable node of an expression tree.

    Attributes
    ----------
    text : str
        The expression with normalized spacing, as it appears in labels.
    span : Span
        Its position in the source. Comparison and hashing ignore it.
    children : tuple of Node
        Its operands or arguments.
    """

    text: str
    span: Span = field(compare=False)
    children: tuple[Node, ...]

    @property
    def key(self) -> str:
        """The identity of a variable: nodes with equal keys are the same variable."""
        return self.text

    def iter_nodes(self) -> Iterator[Node]:
        """Yield this node and its descendants in preorder."""
        yield self
        for child in self.children:
            yield from child.iter_nodes()


@dataclass(frozen=True)
class Name(Node):
    """A reference to a column or a constant. `name` is unquoted, unlike `text`."""

    name: str

    @property
    @override
    def key(self) -> str:
        return format_column_key(self.name)


@dataclass(frozen=True)
class Literal(Node):
    """A number or a quoted string."""

    value: int | float | str


@dataclass(frozen=True)
class Dot(Node):
    """The `.` placeholder, which expands to every column that is not otherwise in use."""


@dataclass(frozen=True)
class Parenthesized(Node):
    """An expression in parentheses."""


@dataclass(frozen=True)
class Unary(Node):
    """A prefix operator (`+`, `-` or `!`) applied to one child."""

    operator: str


@dataclass(frozen=True)
class Chain(Node):
    """Operands joined from left to right by operators of equal precedence.

    `operators[i]` is between `children[i]` and `children[i + 1]`.
    """

    operators: tuple[str, ...]


@dataclass(frozen=True)
class Disjunction(Chain):
    """Operands joined by `|` or `||`: a logical or, or as a term, random effects.

    `bars` has each token as written. Both are the same logical operator, `|` in `operators`.
    """

    bars: tuple[str, ...]


@dataclass(frozen=True)
class Call(Node):
    """A function call. `keywords` has an entry for each child: its keyword, or None."""

    function: str
    keywords: tuple[str | None, ...]

    @property
    def positional_arguments(self) -> list[Node]:
        """The arguments without a keyword."""
        return [
            argument
            for keyword, argument in zip(self.keywords, self.children, strict=True)
            if not keyword
        ]


@dataclass(frozen=True)
class Subscript(Call):
    """A fixed effect with slopes: `g[x]`, or `g[[x]]` without `has_intercept`.

    Its `children` are the grouping variable and then the slope variables.
    """

    has_intercept: bool


@dataclass(frozen=True)
class Ones(Node):
    """A column of ones: the grouping variable of a fixed effect that is just an intercept."""


@dataclass(frozen=True)
class InstrumentPart(Node):
    """The part `endogenous ~ instruments` of a formula. Its `children` are those two sides."""


@dataclass(frozen=True)
class Formula:
    """A parsed formula, `response ~ predictors | absorbed_effects | instrument_part`.

    Attributes
    ----------
    source : str
        The text that the spans of its nodes refer to.
    response, absorbed_effects, instrument_part : Node or None
        The optional parts; None if absent.
    predictors : Node
        The expression between the `~` and the next part.
    double_bar : Node or None
        The first `||` that separates two parts. Expansion rejects it. Parsing does not, because
        the formula of a saved model may have one before its fixed effects.
    """

    source: str = field(compare=False)
    response: Node | None
    predictors: Node
    absorbed_effects: Node | None = None
    instrument_part: InstrumentPart | None = None
    double_bar: Node | None = None

    def __str__(self) -> str:
        return self.format_with_sides(self.response_text, self.predictors.text)

    def format_with_sides(self, lhs: str, rhs: str) -> str:
        """Return the text `lhs ~ rhs`, followed by this formula's other parts."""
        parts = [node.text for node in (self.absorbed_effects, self.instrument_part) if node]
        return (" || " if self.double_bar else " | ").join([f"{lhs} ~ {rhs}", *parts]).lstrip()

    @property
    def response_text(self) -> str:
        """The text of the response, or "" for a one-sided formula."""
        return self.response.text if self.response else ""

    @property
    def top_level_nodes(self) -> list[Node]:
        """The parts of the formula in order, omitting those that are absent."""
        parts = self.response, self.predictors, self.absorbed_effects, self.instrument_part
        return [node for node in parts if node]

    def build_error(self, message: str, node: Node, hint: str = "") -> FormulaError:
        """Build a `FormulaError` that shows the source with carets under `node`."""
        return build_span_error(message, self.source, node.span, hint)


def format_call(function: str, keywords: Iterable[str | None], children: Iterable[Node]) -> str:
    """Return the normalized text of a call, such as `f(x, k=2)`. A None keyword is positional."""
    arguments = zip(keywords, children, strict=True)
    argument_texts = (
        f"{keyword}={node.text}" if keyword else node.text for keyword, node in arguments
    )
    return f"{function}({', '.join(argument_texts)})"


def format_column_key(name: str) -> str:
    """Return the `Node.key` of the column `name`, which is the same however it is quoted."""
    return f"`{name}`"


def quote_name(name: str) -> str:
    """Return `name` as written in a formula: in backticks, unless it is a valid identifier."""
    return name if _IDENTIFIER_PATTERN.fullmatch(name) else wrap_in_backticks(name)


def wrap_in_backticks(name: str) -> str:
    """Quote `name` unconditionally, doubling any backtick inside it."""
    return "`" + name.replace("`", "``") + "`"


def build_span_error(message: str, source: str, span: Span, hint: str = "") -> FormulaError:
    """Build a `FormulaError` of `message`, an excerpt of `source`, carets at `span`, and `hint`."""
    start, end = span[0], min(span[1], span[0] + 2 * _ERROR_CONTEXT_CHARS)
    prefix, highlighted, suffix = (
        escape_control_characters(re.sub(r"\s", " ", segment))
        for segment in (
            "..." * (start > _ERROR_CONTEXT_CHARS)
            + source[max(start - _ERROR_CONTEXT_CHARS, 0) : start],
            source[start:end],
            source[end : end + _ERROR_CONTEXT_CHARS]
            + "..." * (len(source) > end + _ERROR_CONTEXT_CHARS),
        )
    )
    carets = " " * measure_display_width(prefix) + "^" * max(measure_display_width(highlighted), 1)
    lines = [
        escape_control_characters(message),
        "",
        f"    {prefix}{highlighted}{suffix}",
        f"    {carets}",
    ]
    return FormulaError("\n".join([*lines, escape_control_characters(hint)]).rstrip())


def measure_display_width(text: str) -> int:
    """Return the width of `text` in terminal columns: 2 per wide and 0 per combining character."""
    if text.isascii():
        return len(text)
    return int(max(wcswidth(text), 0))


def collect_names(nodes: Iterable[Node]) -> set[str]:
    """Return every name that occurs in `nodes`."""
    return {
        descendant.name
        for node in nodes
        for descendant in node.iter_nodes()
        if isinstance(descendant, Name)
    }


def has_dot(node: Node) -> bool:
    """Return whether `node` or any of its descendants is `.`."""
    return any(isinstance(descendant, Dot) for descendant in node.iter_nodes())


def attach_node(node: Node, formula: Formula) -> Node:
    """Return `node`, which is not from `formula`, with the whole formula as its span in messages."""
    children = tuple(attach_node(child, formula) for child in node.children)
    return replace(node, span=(0, len(formula.source)), children=children)


def replace_spans(source: str, replacements: Iterable[tuple[Span, str]]) -> str:
    """Return `source` with each span replaced by its text. The spans must not overlap."""
    # From right to left, so that the remaining spans stay valid.
    for (start, end), text in sorted(replacements, reverse=True):
        source = source[:start] + text + source[end:]
    return source
