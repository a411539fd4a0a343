"""`ModelSpec`, the fitted encoding state that fitting, prediction and saved models share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from formulareg.data.columns import Batch
from formulareg.design.factors import FactorCoding
from formulareg.design.formula_functions import FACTOR_FUNCTIONS, iter_names
from formulareg.design.interpreter import Interpreter
from formulareg.design.plan import FormulaPlan
from formulareg.design.random_factors import RandomFactor
from formulareg.design.response.response_types import NumericResponse, ResponseType
from formulareg.design.rows.group_codes import GroupCodes, GroupKey
from formulareg.design.rows.missing_values import RequiredColumns
from formulareg.design.sparse_terms import is_sparse_term
from formulareg.design.spec.layout import ColumnLayout, get_layout, get_subterms
from formulareg.design.term_columns import (
    CodedSubterm,
    Term,
    VariableEncoding,
    assign_term_columns,
    iter_coded_subterms,
    iter_column_labels,
)
from formulareg.design.time.lags import LagSpec
from formulareg.design.transforms.accumulators import Transform
from formulareg.design.transforms.smooths import RandomEffectBasis, SmoothBasis, select_smooths
from formulareg.errors import FormulaError, SettingError
from formulareg.formula.expansion import expand_formula
from formulareg.formula.parser import parse_formula
from formulareg.formula.terms import Terms, split_by_argument
from formulareg.formula.tree import Call, Chain, Node, format_call, format_column_key
from formulareg.messages import format_suggestion
from formulareg.type_aliases import IndexArray, MaskArray

# For a factor with more columns than this, sums by level are faster than dummy columns.
_ABSORPTION_LEVEL_THRESHOLD = 32


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """A formula with all the state, fitted on the training rows, that is needed to encode any row.

    Variables are identified by their `Node.key`. Design column indices exclude the intercept.

    Attributes
    ----------
    expanded_terms : Terms
        The expanded formula, with lags rewritten and missing-value indicators added.
    subterms : tuple of tuple of CodedSubterm
        The full-rank coding of each term.
    dot_columns : tuple of str
        The columns that `.` expands to.
    column_types : dict of str to str
        The training type of each data column that the formula uses.
    constants, functions : mapping
        The values and the callables of the user's `env` that the formula uses.
    fitted_transforms : dict of str to Transform
        Keyed by the text of the call, or by the key of an imputed column.
    variable_encodings : dict of str to VariableEncoding
        The factor coding or the column suffixes of each variable, by key.
    time_zones : dict of str to str
        The time zone of each date column that has one.
    lag_spec : LagSpec or None
        How to compute the shifted columns, if the formula has any.
    by_groups : tuple of FactorCoding
        The levels of each `by` variable.
    absorbed_effects : tuple of GroupCodes
        The levels of each fixed effect.
    response_type : ResponseType
        How the response is encoded as numbers.
    is_shared : bool
        Whether the spec was fitted on a superset of the model's rows, which may lack a level.
    random_groups : tuple of GroupCodes
        The levels of each grouping factor of `Terms.group_random_effects`.
    ignores_groups : bool
        Whether every row is encoded as if its random-effects groups were new.
    instrument_encodings : dict of str to VariableEncoding
        The encoding of each of `Terms.instrument_variables`. Only fitting needs it, so it is not
        saved.
    """

    expanded_terms: Terms
    subterms: tuple[tuple[CodedSubterm, ...], ...]
    dot_columns: tuple[str, ...]
    column_types: dict[str, str]
    constants: dict[str, object]
    fitted_transforms: dict[str, Transform]
    variable_encodings: dict[str, VariableEncoding]
    time_zones: dict[str, str]
    functions: Mapping[str, Callable[..., object]] = field(default_factory=dict)
    lag_spec: LagSpec | None = None
    by_groups: tuple[FactorCoding, ...] = ()
    absorbed_effects: tuple[GroupCodes, ...] = ()
    response_type: ResponseType = field(default_factory=NumericResponse)
    is_shared: bool = False
    random_groups: tuple[GroupCodes, ...] = ()
    ignores_groups: bool = False
    instrument_encodings: dict[str, VariableEncoding] = field(default_factory=dict)

    @property
    def formula(self) -> str:
        """The source text of the formula."""
        return self.expanded_terms.formula.source

    @cached_property
    def interpreter(self) -> Interpreter:
        """An interpreter that evaluates the formula with the fitted transforms."""
        env = {**self.constants, **self.functions}
        transforms = self.fitted_transforms
        names = self.column_types if transforms else ()
        imputed_columns = frozenset(
            [name for name in names if format_column_key(name) in transforms]
        )
        return Interpreter(self.expanded_terms.formula, env, transforms, imputed_columns)

    @cached_property
    def required_columns(self) -> RequiredColumns:
        """The data columns to read, and which of them must be non-missing."""
        terms = self.expanded_terms
        plan = FormulaPlan.from_terms(
            replace(terms, instrument_variables={}) if terms.instrument_variables else terms
        )
        return RequiredColumns.from_plan(self.interpreter, plan, self.column_types)

    @cached_property
    def original_terms(self) -> Terms:
        """The terms of `formula` as written: with lag calls, and no indicators from imputation."""
        is_rewritten = self.interpreter.imputed_columns or self.lag_spec or len(self.parts) > 1
        return (
            expand_formula(self.formula, self.dot_columns, allow_unencoded_terms=True)
            if is_rewritten
            else self.expanded_terms
        )

    @cached_property
    def has_averaged_levels(self) -> bool:
        """Whether a factor has a reserved level that no training row had.

        A new row at such a level is averaged over the training levels, whatever `unseen` is.
        """
        return any(coding.averaged_levels for coding in self.factors.values())

    @cached_property
    def _layout(self) -> ColumnLayout:
        return get_layout(self.expanded_terms, self.variable_encodings, self.subterms)

    @property
    def variable_labels(self) -> Mapping[str, str]:
        """The display label of each variable, by key."""
        return self._layout.variable_labels

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        """The terms in design order, each with its slice of columns."""
        return self._layout.terms

    @cached_property
    def labels(self) -> list[str]:
        """The labels of the design columns, without the intercept."""
        return list(self._layout.labels)

    @property
    def coefficient_index(self) -> pd.Index[str]:
        """A new index of `labels`, after "Intercept" if the design has one."""
        return self._layout.coefficient_index.view()

    def list_column_labels(self, terms: Sequence[Term]) -> list[str]:
        """Return the labels of the design columns of `terms`, in order."""
        return [
            label
            for term in terms
            for label in iter_column_labels(term, self.variable_encodings, self.variable_labels)
        ]

    def recode_terms(self, terms: Sequence[Term]) -> tuple[Term, ...]:
        """Return `terms` with the coding and columns that they would have without the others."""
        term_subset = replace(self.expanded_terms, terms=tuple(term.variables for term in terms))
        return assign_term_columns(
            term_subset,
            iter_coded_subterms(term_subset, self.variable_encodings, self.smooths),
            self.variable_encodings,
            self.variable_labels,
        )

    @cached_property
    def intercept(self) -> bool:
        """Whether the design has an intercept. False with fixed effects, which absorb it."""
        return self._layout.intercept

    @cached_property
    def fixed_effect_keys(self) -> list[GroupKey]:
        """For each fixed effect, the key that maps the rows of a batch to its level codes."""
        if not self.absorbed_effects:
            return []
        nodes_and_codes = zip(
            self.expanded_terms.absorbed_effects, self.absorbed_effects, strict=True
        )
        return [
            GroupKey(partial(self.interpreter.evaluate_columns, nodes), group_codes)
            for nodes, group_codes in nodes_and_codes
        ]

    @cached_property
    def random_factors(self) -> list[RandomFactor]:
        """The grouping factors of the random effects, in decreasing order of their level counts."""
        if not self.random_groups:
            return []
        terms = self.expanded_terms
        factors = (
            RandomFactor.from_terms(
                effects,
                GroupKey(
                    partial(self.interpreter.evaluate_columns, effects[0].grouping_variables),
                    groups,
                ),
                terms,
                self.variable_encodings,
                self.variable_labels,
            )
            for effects, groups in zip(
                terms.group_random_effects(), self.random_groups, strict=True
            )
        )
        return sorted(factors, key=lambda factor: -len(factor.key))

    @cached_property
    def random_slope_keys(self) -> set[str]:
        """The keys of the variables that have random slopes."""
        effects = self.expanded_terms.random_effects
        return {key for effect in effects for term in effect.term_keys for key in term}

    def drop_random_effects(self) -> ModelSpec:
        """Return the spec of the fixed effects alone, which has the same design columns."""
        terms = self.expanded_terms
        used_keys = {key for term in terms.terms for key in term}
        variables = {key: node for key, node in terms.variables.items() if key in used_keys}
        terms = replace(terms, random_effects=(), variables=variables)
        return replace(
            self,
            expanded_terms=terms,
            column_types=self._select_column_types(terms.nodes),
            variable_encodings={key: self.variable_encodings[key] for key in variables},
            random_groups=(),
        )

    @cached_property
    def _split_parts(self) -> tuple[ModelSpec, ...]:
        count = len(self.expanded_terms.terms)
        return tuple(
            replace(
                self,
                expanded_terms=part,
                subterms=subterms,
                variable_encodings={key: self.variable_encodings[key] for key in part.variables},
            )
            for part, subterms in zip(
                self.expanded_terms.parts,
                (self.subterms[:count], self.subterms[count:]),
                strict=True,
            )
        )

    @property
    def parts(self) -> tuple[ModelSpec, ...]:
        """The spec of each of `Terms.parts`. The design has their columns side by side."""
        return (self,) if self.expanded_terms.zero_intercept is None else self._split_parts

    @property
    def has_instruments(self) -> bool:
        """Whether the formula has an instrument part."""
        return bool(self.expanded_terms.endogenous_terms)

    def set_instruments(self, encodings: Mapping[str, VariableEncoding]) -> ModelSpec:
        """Return a spec with the instruments' `encodings`, and without the types of their columns."""
        if not (variables := self.expanded_terms.instrument_variables):
            return self
        nodes = replace(self.expanded_terms, instrument_variables={}).nodes
        return replace(
            self,
            column_types=self._select_column_types(nodes),
            instrument_encodings={key: encodings[key] for key in variables},
        )

    def append_instruments(self, column_types: Mapping[str, str]) -> ModelSpec:
        """Return a spec whose terms end with the instruments, given the training `column_types`."""
        terms = self.expanded_terms.with_instruments
        encodings = self.variable_encodings | self.instrument_encodings
        return replace(
            self,
            expanded_terms=terms,
            subterms=get_subterms(terms, encodings, ()),
            column_types=dict(column_types),
            variable_encodings=encodings,
        )

    def is_exogenous(self, term: Term) -> bool:
        """Return whether `term` is on neither side of an instrument part."""
        terms = self.expanded_terms
        return term.variables not in terms.endogenous_terms + terms.instrument_terms

    def ignore_groups(self) -> ModelSpec:
        """Return a spec for which every random-effects group is new, so no column must name it."""
        nodes = replace(self.expanded_terms, random_effects=()).nodes
        return replace(self, column_types=self._select_column_types(nodes), ignores_groups=True)

    def _select_column_types(self, nodes: Sequence[Node]) -> dict[str, str]:
        return {name: self.column_types[name] for name in self.list_node_columns(*nodes)}

    @property
    def column_count(self) -> int:
        """The number of design columns, without the intercept."""
        return int(self.terms[-1].columns.stop) if self.terms else 0

    @property
    def response(self) -> Node | None:
        """The expression of the response, or None for a one-sided formula."""
        return self.expanded_terms.formula.response

    @cached_property
    def factors(self) -> dict[str, FactorCoding]:
        """The coding of each categorical variable, by key."""
        return {
            key: encoding
            for key, encoding in self.variable_encodings.items()
            if isinstance(encoding, FactorCoding)
        }

    @cached_property
    def smooths(self) -> dict[str, SmoothBasis | RandomEffectBasis]:
        """The fitted basis of each smooth, by key."""
        return select_smooths(self.fitted_transforms)

    def is_smooth(self, term: Term) -> bool:
        """Return whether a variable of `term` is a smooth or a random effect."""
        return any(key in self.smooths for key in term.variables)

    @cached_property
    def smooth_column_mask(self) -> MaskArray:
        """Boolean mask of the design columns of smooth terms, of shape (n_columns,)."""
        term_mask = np.array(list(map(self.is_smooth, self.terms)), bool)
        return np.repeat(term_mask, np.array([term.column_count for term in self.terms], int))

    @cached_property
    def contrast_coded_factors(self) -> set[str]:
        """The keys of the factors that at least one term codes by contrasts."""
        subterms = (subterm for term in self.terms for subterm in term.subterms)
        return {key for subterm in subterms for key, is_full_rank in subterm if not is_full_rank}

    @cached_property
    def absorbable_term(self) -> Term | None:
        """The largest factor term that can be fitted by level means in place of dummy columns.

        It must exceed `_ABSORPTION_LEVEL_THRESHOLD` columns and, with any intercept, have one
        parameter per level. None if there is no such term, or if the model has fixed effects.
        """
        if self.absorbed_effects:
            return None
        candidates = [
            term
            for term in self.terms
            if term.coding
            and term.column_count > _ABSORPTION_LEVEL_THRESHOLD
            and term.column_count + self.intercept == len(term.coding.levels)
            and (term.coding.scheme == "treatment" or not self.intercept)
            and self.is_exogenous(term)
        ]
        return max(candidates, key=lambda term: term.column_count, default=None)

    def is_missing_indicator(self, term: Term) -> bool:
        """Return whether `term` is a main effect of the form `is.na(x)`."""
        node = self.expanded_terms.variables[term.variables[0]]
        return len(term.variables) == 1 and isinstance(node, Call) and node.function == "is.na"

    def is_sparse(self, term: Term) -> bool:
        """Return whether `term` is faster to process as sparse columns.

        Always False with fixed effects, since projecting them out would make the columns dense.
        """
        return (
            term.column_count > 1
            and not self.absorbed_effects
            and is_sparse_term(term, self.variable_encodings)
        )

    def find_term(self, name: str) -> Term | None:
        """Return the term that `name` denotes, or None.

        `name` is a label, or the term's variables in any order and with any spacing or quoting.
        `g` also matches `C(g)` or `factor(g, ...)`, and `s(x)` matches `s(x, k=5)`.
        """
        if (exact_match := self._terms_by_label.get(name.strip())) is not None:
            return exact_match
        try:
            expression = parse_formula(f"~ {name}").predictors
        except FormulaError:
            return None
        is_interaction = isinstance(expression, Chain) and set(expression.operators) == {":"}
        nodes = expression.children if is_interaction else split_by_argument(expression)
        keys = [node.key for node in nodes]
        requested_keys = {
            key if key in self.variable_encodings else self._key_aliases.get(key) for key in keys
        }
        return next((term for term in self.terms if set(term.variables) == requested_keys), None)

    def require_term(self, name: str, option_name: str) -> Term:
        """Return `find_term(name)`, or raise a `SettingError` that cites `option_name`."""
        if (term := self.find_term(str(name))) is None:
            hint = format_suggestion(str(name), self._terms_by_label)
            raise SettingError(f"{option_name} names {name!r}, which is not a term. {hint}")
        return term

    @cached_property
    def _terms_by_label(self) -> dict[str, Term]:
        return {term.label: term for term in self.terms}

    @cached_property
    def _key_aliases(self) -> dict[str, str]:
        """Variable keys by their short forms: `g` for `C(g)`, and `s(x)` for `s(x, k=5)`."""
        aliases = {self.unwrap_factor(key).key: key for key in self.factors}
        for key, node in self.expanded_terms.variables.items():
            if key in self.smooths and isinstance(node, Call):
                arguments = node.positional_arguments
                aliases[format_call(node.function, [None] * len(arguments), arguments)] = key
        return aliases

    def unwrap_factor(self, key: str) -> Node:
        """Return the node of the variable `key` without its factor call: `id` for `C(id)`."""
        node = self.expanded_terms.variables[key]
        is_wrapped = isinstance(node, Call) and node.function in FACTOR_FUNCTIONS
        return node.children[0] if is_wrapped else node

    def list_factor_keys(self, term: Term) -> list[str]:
        """Return the keys of the categorical variables of `term`."""
        return [key for key in term.variables if key in self.factors]

    def list_numeric_columns(self, term: Term) -> list[str]:
        """Return the names of the data columns that the non-categorical variables of `term` use."""
        keys = (key for key in term.variables if key not in self.factors)
        return self.list_node_columns(*(self.expanded_terms.variables[key] for key in keys))

    def list_node_columns(self, *nodes: Node) -> list[str]:
        """Return the distinct names of the data columns in `nodes`, in order of appearance."""
        names = (name.name for node in nodes for name in iter_names(node))
        return list(dict.fromkeys(name for name in names if name in self.column_types))

    def list_term_columns(self, term: Term) -> list[str]:
        """Return the names of the data columns that `term` uses."""
        return self.list_node_columns(
            *(self.expanded_terms.variables[key] for key in term.variables)
        )

    @cached_property
    def predictors(self) -> list[str]:
        """The names of the data columns that prediction needs."""
        terms = self.expanded_terms
        return self.list_node_columns(
            *terms.variables.values(), *terms.offsets, *terms.grouping_nodes
        )

    def find_input_types(self, columns: Sequence[str]) -> dict[str, str]:
        """Return the names and types of the input columns from which `columns` are computed.

        A lag or an adstock is replaced by the columns that it reads, and those that order the rows.
        """
        column_types = {name: self.column_types[name] for name in columns}
        if self.lag_spec is None or not any(map(self.lag_spec.has_column, columns)):
            return column_types
        return self.lag_spec.input_types | self.lag_spec.find_input_types(column_types)

    def compute_group_ids(self, batch: Batch) -> IndexArray:
        """Return the id of each row's `by` group, of shape (n_rows,).

        The id is a mixed-radix number whose digits are the level codes of the `by` variables, the
        first being the most significant. It is -1 if any level did not occur in training.
        """
        group_ids, is_known = np.zeros(len(batch), np.int64), np.ones(len(batch), bool)
        for node, coding in zip(self.expanded_terms.by, self.by_groups, strict=True):
            factor = self.interpreter.evaluate_column(node, batch).factor
            codes = coding.build_code_map(factor).take(factor.values)
            group_ids = group_ids * len(coding.levels) + codes
            is_known &= codes >= 0
        return np.where(is_known, group_ids, -1)

    @cached_property
    def ungrouped_spec(self) -> ModelSpec:
        """A copy of the spec without its `by` variables, for the fit of a single group."""
        terms = replace(self.expanded_terms, by=())
        column_types = self._select_column_types(terms.nodes)
        return replace(
            self, expanded_terms=terms, column_types=column_types, by_groups=(), is_shared=True
        )
