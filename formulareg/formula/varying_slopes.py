"""Fixed effects with a slope for each level, written `state[year]` as in fixest."""

from collections.abc import Iterable
from typing import NamedTuple

from formulareg.formula.tree import Formula, Node, Ones, Subscript


class VaryingSlopes(NamedTuple):
    """The variables that have a slope for each level of a fixed effect; none for a plain one."""

    variables: tuple[Node, ...] = ()
    has_intercept: bool = True

    def format_effect(self, label: str) -> str:
        """Return the formula text of the fixed effect whose grouping is written `label`."""
        if not self.variables:
            return label
        brackets = f"[{', '.join(node.text for node in self.variables)}]"
        return label + (brackets if self.has_intercept else f"[{brackets}]")


def split_varying_slopes(
    formula: Formula, terms: Iterable[tuple[Node, ...]], has_intercept: bool
) -> tuple[tuple[tuple[Node, ...], ...], tuple[VaryingSlopes, ...]]:
    """Return the grouping variables and the slopes of each fixed effect in `terms`.

    The slopes are an empty tuple if no effect has any.
    Terms with the same grouping are merged. If all are slopes alone, an effect of one level is added
    for the intercept. Raises `FormulaError` if that was removed, so `has_intercept` is False.
    """
    effects: dict[frozenset[str], tuple[tuple[Node, ...], VaryingSlopes]] = {}
    for term in terms:
        subscripts = [node for node in term if isinstance(node, Subscript)]
        if subscripts[1:]:
            message = "A fixed effect can have only one list of slopes, as in a^b[x1, x2]."
            raise formula.build_error(message, subscripts[1])
        grouping = tuple(node.children[0] if node in subscripts else node for node in term)
        key = frozenset(node.key for node in grouping)
        grouping, slopes = effects.get(key, (grouping, VaryingSlopes(has_intercept=False)))
        variables = [*slopes.variables, *(node for s in subscripts for node in s.children[1:])]
        for node in variables:
            if formula.response and node.key == formula.response.key:
                raise formula.build_error("The response cannot have a varying slope.", node)
        effects[key] = (
            grouping,
            VaryingSlopes(
                tuple({node.key: node for node in variables}.values()),
                slopes.has_intercept or all(node.has_intercept for node in subscripts),
            ),
        )
    pairs = list(effects.values())
    if pairs and not any(slopes.has_intercept for _, slopes in pairs):
        if not has_intercept:
            message = "A model with fixed effects always has an intercept. Do not remove it."
            raise formula.build_error(message, formula.predictors)
        pairs.append(((Ones("1", pairs[0][0][0].span, ()),), VaryingSlopes()))
    all_slopes = tuple(slopes for _, slopes in pairs)
    has_slopes = any(slopes.variables for slopes in all_slopes)
    return tuple(grouping for grouping, _ in pairs), all_slopes if has_slopes else ()
