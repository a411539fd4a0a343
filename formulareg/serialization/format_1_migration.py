"""Migration of saved models from format 1 to format 2, on plain dicts.

Format 1 stores a formula's text but not its terms, so this module contains a frozen copy of the
term algebra and factor coding of that format. It must not track changes to `formula.expansion` or to
the coding rules in `design`.
"""

import json
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import combinations

from formulareg.formula.parser import parse_formula
from formulareg.formula.tree import (
    Call,
    Chain,
    Dot,
    Literal,
    Name,
    Node,
    Parenthesized,
    Unary,
    quote_name,
)
from formulareg.serialization.schema import JSONObject

_TAGS_BY_CLASS_NAME = {
    "Coding": "factor",
    "Statistic": "statistic",
    "Scaled": "scaled",
    "Cut": "cut",
    "Polynomial": "polynomial",
    "Spline": "spline",
    "Radial": "radial basis",
    "Wavelets": "wavelets",
    "Moments": "moments",
    "Covariance": "covariance",
    "Absorbed": "absorbed factor",
    "Relations": "relations",
    "Path": "path",
    "Curve": "cv curve",
    "ResidualSums": "residual sums",
    "Linear": "linear",
    "Inference": "least squares",
    "Local": "local",
    "Calibrated": "lattice",
}
_TAGS_BY_SOLVER = {
    "ridge": "penalized",
    "lasso": "penalized",
    "stagewise": "stagewise",
    "gd": "descent",
}
_TermKeys = tuple[str, ...]


def migrate_format_1(body: JSONObject) -> JSONObject:
    """Return the format 1 model `body` as a record that `decode_fit` accepts."""
    # Later formats store column names and levels in Unicode normal form NFC.
    text = unicodedata.normalize("NFC", json.dumps(body, ensure_ascii=False))
    body = json.loads(text, object_hook=_replace_record_tag)
    fit = body["fit"]["fields"]
    model_spec = fit["blueprint"]["fields"]
    factors = {key for key, encoding in model_spec["shapes"]["items"] if isinstance(encoding, dict)}
    solution = _migrate_solution(fit["solution"], body["solver"])
    return {
        "solver": body["solver"],
        "settings": _infer_settings(solution),
        **{
            name: model_spec[name]
            for name in ("formula", "dot", "kinds", "constants", "learnt", "shapes")
        },
        **_expand_formula(model_spec["formula"], model_spec["dot"], factors),
        "labels": None,
        "functions": body["functions"],
        "zones": _encode_dict({}),
        "solution": solution,
        "nobs": fit["nobs"],
        "notes": fit["data_notes"],
        "weights": fit["weights"],
        "residual_sums": fit["known_sums"],
        "sds": fit["known_spreads"],
        "shares": None,
    }


def _replace_record_tag(record: JSONObject) -> JSONObject:
    """Replace a record's class name with its tag. An unknown class is taken to be a plug-in's."""
    if "fields" not in record:
        return record
    if record["type"] in _TAGS_BY_CLASS_NAME:
        return record | {"type": _TAGS_BY_CLASS_NAME[record["type"]]}
    return record | {"type": "plug-in", "class": record["type"]}


def _encode_dict(values: JSONObject) -> JSONObject:
    return {"type": "dict", "items": [list(item) for item in values.items()]}


def _migrate_solution(record: JSONObject, solver: str) -> JSONObject:
    """Return a solution `record` in format 2, modifying its "fields" in place.

    Format 1 stores some values in generic dicts or in the text of notes, where format 2 has fields.
    """
    tag, fields = record["type"], record["fields"]
    summary_items, tuned = dict(fields["facts"]["items"]), dict(fields["tuned"]["items"])
    fields["objective"] = summary_items.pop("Objective", "")
    fields["facts"] = _encode_dict(summary_items)
    if tag == "least squares":
        fields["exact"] = any(note.startswith("The fit is exact") for note in fields["notes"])
        fields["alias_notes"] = [note for note in fields["notes"] if "aliased" in note]
        fields |= {"lags": summary_items.get("Lags"), "blind_spots": []}
    elif tag == "local":
        fields["kernel"], fields["neighbours"] = fields.pop("shape"), fields.pop("count")
        if "bandwidth" in tuned:
            bandwidths = [bandwidth for _, bandwidth in tuned["bandwidth"]["items"]]
            layout = {"dtype": "float64", "shape": [len(bandwidths)], "order": "C"}
            fields["bandwidths"] = {"type": "array", **layout, "values": bandwidths}
    elif tag == "lattice" or (tag == "linear" and solver in _TAGS_BY_SOLVER):
        tag, attributes = _TAGS_BY_SOLVER.get(solver, tag), dict(fields["attributes"]["items"])
        fields |= tuned | {"attributes": _encode_dict({})}
        if "effective_df" in attributes:
            fields["effective_df"] = attributes["effective_df"]
    return record | {"type": tag}


def _infer_settings(solution: JSONObject) -> JSONObject | None:
    """Return the solver settings, which format 1 omits, or None if they cannot be recovered.

    The solution determines them only for OLS without clustered standard errors.
    """
    fields = solution["fields"]
    if solution["type"] != "least squares" or fields["cov_type"] == "cluster":
        return None
    return {"cov_type": fields["cov_type"], "maxlags": fields["lags"], "cluster": None}


def _expand_formula(formula: str, dot_columns: list[str], factors: set[str]) -> JSONObject:
    """Return the "intercept", "variables", "offsets" and "terms" entries for `formula`.

    `dot_columns` are the columns that "." expands to, and `factors` the keys of categorical
    variables.
    """
    expander = _Format1TermExpander(dot_columns)
    terms = sorted(expander.expand_node(parse_formula(formula).predictors), key=len)
    used_keys = {key for term in terms for key in term}
    nodes = {key: node for key, node in expander.variables.items() if key in used_keys}
    offsets = [
        key for key, node in nodes.items() if isinstance(node, Call) and node.function == "offset"
    ]
    index_by_key = {key: index for index, key in enumerate(nodes)}
    spanned = {frozenset[str]()} if expander.has_intercept else set()
    return {
        "intercept": expander.has_intercept,
        "variables": {key: node.text for key, node in nodes.items() if key not in offsets},
        "offsets": [nodes[key].text for key in offsets],
        "terms": [
            {
                "variables": term,
                "pieces": _build_subterms(
                    sorted(term, key=index_by_key.__getitem__), factors, spanned
                ),
            }
            for term in terms
            if term[0] not in offsets
        ],
    }


def _build_subterms(
    keys: list[str], factors: set[str], spanned: set[frozenset[str]]
) -> list[list[list[str | bool]]]:
    """Return the non-redundant coding of the term whose variables are `keys`.

    Each subterm is a list of [key, is_full_rank] pairs. `spanned` holds the sets of variables that
    earlier terms already span, and is updated in place.
    """
    factor_keys, numeric_keys = [key for key in keys if key in factors], frozenset(keys) - factors
    subsets = (
        subset for size in range(len(factor_keys) + 1) for subset in combinations(factor_keys, size)
    )
    subterms = [
        dict.fromkeys(subset, False)
        for subset in subsets
        if numeric_keys.union(subset) not in spanned
    ]
    spanned.update(map(numeric_keys.union, subterms))

    def iter_merges() -> Iterator[tuple[dict[str, bool], dict[str, bool], str]]:
        for lower_order in subterms:
            for key in factor_keys:
                if (
                    key not in lower_order
                    and (higher_order := lower_order | {key: False}) in subterms
                ):
                    yield lower_order, subterms[subterms.index(higher_order)], key

    # A subterm and its product with a reduced-rank factor span the same space as its product with
    # that factor at full rank.
    while merge := next(iter_merges(), None):
        merge[1][merge[2]] = True
        subterms.remove(merge[0])
    return [
        [
            [key, full_rank_flags.get(key, True)]
            for key in keys
            if key in full_rank_flags or key in numeric_keys
        ]
        for full_rank_flags in subterms
    ]


def _drop_duplicate_terms(terms: Iterable[Iterable[str]]) -> list[_TermKeys]:
    unique_terms: dict[frozenset[str], _TermKeys] = {}
    for term in map(dict.fromkeys, terms):
        unique_terms.setdefault(frozenset(term), tuple(term))
    return list(unique_terms.values())


class _Format1TermExpander:
    """Expands a formula's syntax tree into terms by the rules of format 1."""

    def __init__(self, dot_columns: list[str]) -> None:
        self.dot_columns, self.has_intercept = dot_columns, True
        self.variables: dict[str, Node] = {}

    def expand_node(self, node: Node, is_added: bool = True) -> list[_TermKeys]:
        """Return the terms of `node`, updating `variables` and `has_intercept`.

        `is_added` is false if `node` is subtracted, which reverses the meaning of the literals 0
        and 1.
        """
        match node:
            case Dot():
                names = [Name(quote_name(name), node.span, (), name) for name in self.dot_columns]
                return [term for name in names for term in self.expand_node(name)]
            case Parenthesized():
                return self.expand_node(node.children[0], is_added)
            case Literal():
                self.has_intercept = is_added == bool(node.value)
                return []
            case Unary():
                operand_terms = self.expand_node(
                    node.children[0], is_added == (node.operator == "+")
                )
                return operand_terms if node.operator == "+" else []
            case Chain(operators=("+" | "-", *_)):
                return self._expand_sum(node, is_added)
            case Chain(operators=("^",), children=(base, Literal(value=int(order)))):
                terms = self.expand_node(base)
                degrees = range(1, min(order, len(terms)) + 1)
                return _drop_duplicate_terms(
                    sum(combination, ())
                    for degree in degrees
                    for combination in combinations(terms, degree)
                )
            case Chain():
                return self._expand_product(node)
        return [(self.variables.setdefault(node.key, node).key,)]

    def _expand_sum(self, node: Chain, is_added: bool) -> list[_TermKeys]:
        terms_by_key: dict[frozenset[str], _TermKeys] = {}
        for operator, operand in zip(("+", *node.operators), node.children, strict=True):
            if isinstance(operand, Unary) and operand.operator == "-":
                operator, operand = "-", operand.children[0]
            for term in self.expand_node(operand, is_added == (operator == "+")):
                if operator == "+":
                    terms_by_key.setdefault(frozenset(term), term)
                else:
                    terms_by_key.pop(frozenset(term), None)
        return list(terms_by_key.values())

    def _expand_product(self, node: Chain) -> list[_TermKeys]:
        terms = self.expand_node(node.children[0])
        for operator, operand in zip(node.operators, node.children[1:], strict=True):
            operand_terms = self.expand_node(operand)
            left_terms = [sum(terms, ())] if operator == "/" else terms
            right_terms = [sum(operand_terms, ())] if operator == "%in%" else operand_terms
            kept_terms = {"*": terms + operand_terms, "/": terms}.get(operator, [])
            terms = _drop_duplicate_terms(
                [*kept_terms, *(a + b for a in left_terms for b in right_terms)]
            )
        return terms
