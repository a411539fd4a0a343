"""Registries of the built-in functions and constants of formulas, and predicates on their calls."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial

import numpy as np

from formulareg.design import factors, transforms
from formulareg.design.factors import CONTRASTS, Contrast
from formulareg.design.transforms.accumulators import StatefulTransform, Transform
from formulareg.formula.tree import Call, Name, Node

FACTOR_FUNCTIONS = ("C", "factor", "as.factor", "ordered")
STATEFUL_TRANSFORMS: dict[str, Callable[..., StatefulTransform[Transform]]] = (
    transforms.collect_registry("STATEFUL_TRANSFORMS")
)
FUNCTIONS: dict[str, Callable[..., object]] = {
    **transforms.collect_registry("FUNCTIONS"),
    **dict.fromkeys(FACTOR_FUNCTIONS, factors.build_categorical),
    **{name: partial(Contrast.from_name, name) for name in CONTRASTS},
    "relevel": factors.set_reference_level,
}
CONSTANTS = {
    **dict.fromkeys(("TRUE", "True", "T"), True),
    **dict.fromkeys(("FALSE", "False", "F"), False),
    **dict.fromkeys(("NULL", "None")),
    **dict.fromkeys(("pi", "np.pi"), np.pi),
    **dict.fromkeys(("Inf", "np.inf"), np.inf),
    **dict.fromkeys(("NA", "np.nan"), np.nan),
}
# Keyword arguments in which `T` and `F` are constants, even if a column has that name.
_BOOLEAN_KEYWORDS = (
    *("raw", "scaled", "intercept", "include_intercept"),
    *("right", "include.lowest", "labels", "na.rm"),
)
get_signature = cache(inspect.signature)


@lru_cache(256)
def resolve_builtin_name(function: str) -> str:
    """Return the name under which to look up `function`: "log" for "np.log" or "numpy.log".

    "np.std" and "np.var" keep their prefix, because NumPy divides by n where R divides by n - 1.
    """
    if function in STATEFUL_TRANSFORMS or not function.startswith(("np.", "numpy.")):
        return function
    unqualified_name = function.partition(".")[2]
    return f"np.{unqualified_name}" if unqualified_name in ("std", "var") else unqualified_name


def is_keyword_value(call: Call, index: int) -> bool:
    """Return whether argument `index` of `call` is a reserved word, such as `Sum` or `T`.

    In the argument positions that expect such a word, a column of the same name does not shadow it.
    """
    argument, keyword = call.children[index], call.keywords[index]
    if not isinstance(argument, Name):
        return False
    if call.function in FACTOR_FUNCTIONS and (
        keyword == "contrast" or (index, keyword) == (1, None)
    ):
        return argument.text in CONTRASTS or f"contr.{argument.text}" in CONTRASTS
    return keyword in _BOOLEAN_KEYWORDS and argument.text in CONSTANTS


def has_labels(call: Call) -> bool:
    """Return whether a factor call passes labels, as in `factor(x, levels, labels)`."""
    has_positional_labels = call.function != "C" and call.keywords[2:3] == (None,)
    return "labels" in call.keywords or has_positional_labels


def iter_names(node: Node) -> Iterator[Name]:
    """Yield the name nodes under `node` that refer to columns or constants, not reserved words."""
    if isinstance(node, Name):
        yield node
    for index, child in enumerate(node.children):
        if not (isinstance(node, Call) and is_keyword_value(node, index)):
            yield from iter_names(child)


def is_cut_at_quantiles(node: Node) -> bool:
    """Return whether `node` is a call like `cut(x, quantile(x))` without `include.lowest=TRUE`.

    As in R, the value at the open end of the range then falls in no interval, and is missing.
    """
    if not isinstance(node, Call) or node.function != "cut":
        return False
    keyword_arguments = dict(zip(node.keywords, node.children, strict=True))
    if (flag := keyword_arguments.get("include.lowest")) and CONSTANTS.get(flag.text) is not False:
        return False
    return any(
        isinstance(argument, Call) and argument.function == "quantile"
        for argument in node.children[1:]
    )
