"""A formula and its options, validated against a data source and ready to be fitted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, combinations

import numpy as np

from formulareg.data.columns import normalize_unicode
from formulareg.data.sources.base import Source
from formulareg.design.comparisons import check_compared_values
from formulareg.design.design import Design
from formulareg.design.expressions import ensure_column
from formulareg.design.formula_functions import FACTOR_FUNCTIONS
from formulareg.design.interpreter import Interpreter
from formulareg.design.plan import FormulaPlan, expand_for_schema, list_calls
from formulareg.design.response.response_types import (
    NO_TRIALS_REASON,
    NUMERIC_RESPONSES,
    HasTrialsPredicate,
    ResponseType,
    TrialsResponse,
)
from formulareg.design.row_options import (
    RowOptions,
    attach_option_column,
    format_hidden_name,
    is_column_name_list,
)
from formulareg.design.rows.group_codes import GroupKey, GroupLevels
from formulareg.design.rows.missing_values import RequiredColumns
from formulareg.design.rows.row_filter import (
    IncompleteRowsError,
    RowFilter,
    UsedRows,
    find_empty_columns,
)
from formulareg.design.spec.fit_spec import (
    UninformativeColumnsError,
    find_implicit_columns,
    fit_model_spec,
    fit_transforms,
)
from formulareg.design.spec.imputation import find_imputable_predictors
from formulareg.design.spec.indicator_terms import list_indicator_calls
from formulareg.design.time.lags import TIME_COLUMN, LagSpec, build_shift_rewriter, load_into_memory
from formulareg.design.time_columns import fit_time_columns
from formulareg.errors import FormulaError, SettingError
from formulareg.formula.expansion import build_by_node, expand_formula
from formulareg.formula.parser import convert_formulaic_formula, parse_formula
from formulareg.formula.shifts import SHIFT_FUNCTIONS, TIME_FUNCTIONS, has_call
from formulareg.formula.terms import Terms
from formulareg.formula.tree import Call, Formula, Node
from formulareg.formula.zero_part import add_zero_part
from formulareg.migration_hints import INSTRUMENTS_HINT
from formulareg.type_aliases import Environment, FormulaLike, RowValues

MAX_CLUSTER_DIMENSIONS = 4  # clustering in d dimensions needs 2**d - 1 group keys

# The column that a solver setting names, or the columns of multiway clustering.
type _KeyColumns = str | tuple[str, ...]


@dataclass(frozen=True, eq=False)
class BoundFormula:
    """An expanded formula whose variables and options are resolved to columns of a source.

    Attributes
    ----------
    terms : Terms
        The expanded formula, with lags rewritten as shifted columns.
    dot_columns : tuple of str
        The columns that `.` expands to.
    original_source : Source
        The source as the caller passed it, kept for refitting.
    source : Source
        The source with the subset applied and the derived columns added.
    columns : list of str
        The columns of `source` that the fit reads.
    options : RowOptions
        The row options, with values replaced by column names.
    keys : dict of str to str or tuple of str
        The column or columns of each solver setting that names any, such as "cluster".
    env : dict
        The user's constants and functions, by name.
    lag_spec : LagSpec or None
        The definition of the shifted columns, if the formula has any.
    excluded_columns : mapping of str to str
        The reason for each column that was excluded from the expansion of `.`.
    accepted_responses : frozenset of type
        The types of response that the solver accepts.
    allow_saturation : bool
        Whether a factor may have one level per observation. True for the models in which a
        saturated fit still has standard errors.
    """

    terms: Terms
    dot_columns: tuple[str, ...]
    original_source: Source
    source: Source
    columns: list[str]
    options: RowOptions
    keys: dict[str, _KeyColumns]
    env: Environment
    lag_spec: LagSpec | None = None
    excluded_columns: Mapping[str, str] = field(default_factory=dict)
    accepted_responses: frozenset[type[ResponseType]] = NUMERIC_RESPONSES
    allow_saturation: bool = False

    @classmethod
    def from_formula(
        cls,
        formula: FormulaLike,
        original_source: Source,
        options: RowOptions,
        keys: Mapping[str, RowValues | None] | None = None,
        env: Environment | None = None,
        allow_unencoded_terms: bool = False,
        zero_formula: Formula | None = None,
    ) -> BoundFormula:
        """Parse and expand `formula`, and resolve its names against `original_source`.

        `keys` maps solver settings to a column name, an expression or one value per row. Per-row
        values in `keys` and `options` are attached to `original_source` as hidden columns.
        `allow_unencoded_terms` is passed to `expand_formula`. `zero_formula` is the zero part of a
        count model.

        Raise `FormulaError` if the formula is invalid or names an unknown column, `DataError` if
        an option names an unknown column, and `SettingError` for an invalid `env` or number of
        cluster columns.
        """
        formula = convert_formulaic_formula(formula)
        parsed_formula = parse_formula(formula)
        env = validate_env(env) if env else {}
        options = options.with_column_names(original_source)
        columns_by_setting = {
            name: _resolve_key_columns(original_source, name, value)
            for name, value in (keys or {}).items()
            if _is_column_reference(name, value, original_source)
        }
        nodes = parsed_formula.top_level_nodes + (
            zero_formula.top_level_nodes if zero_formula else []
        )
        timed_nodes = [] if options.time is None else nodes
        is_shifted = has_call(SHIFT_FUNCTIONS, *timed_nodes)
        source = options.apply_to_source(
            load_into_memory(original_source) if is_shifted else original_source, env
        )
        for name, key_columns in columns_by_setting.items():
            for column in _as_tuple(key_columns):
                source = ensure_column(source, column, name, env)
        for text in options.by or ():
            source = ensure_column(source, text, "by", env)
        key_column_names = _flatten_key_columns(columns_by_setting)
        terms, dot_columns = expand_for_schema(
            formula,
            tuple(original_source.names),
            (*options.reserved_columns, *key_column_names, *original_source.index_names),
            tuple([name for name, value in env.items() if not callable(value)]),
            allow_unencoded_terms,
        )
        if zero_formula is not None:
            terms = add_zero_part(terms, zero_formula)
        available_columns, lag_spec = dict.fromkeys(original_source.names), None
        if has_call(TIME_FUNCTIONS, *timed_nodes):
            rewriter = build_shift_rewriter(parsed_formula, available_columns, env)
            terms = rewriter.rewrite_terms(terms)
            unit_columns = (*(options.panel or ()), *(options.by or ()))
            lag_spec, source = fit_time_columns(source, rewriter, unit_columns, env)
            available_columns |= dict.fromkeys([*lag_spec.shifts, *lag_spec.adstocks])
        if options.by:
            available_columns[format_hidden_name("by")] = None
            by_nodes = (
                build_by_node(text, text in available_columns, parsed_formula)
                for text in options.by
            )
            terms = replace(terms, by=tuple(by_nodes))
        plan, interpreter = FormulaPlan.from_terms(terms), Interpreter(parsed_formula, env, {})
        try:
            used_columns = interpreter.list_columns(plan.references, available_columns)
        except FormulaError as error:  # the notes on reading the file may explain an unknown name
            notes = [f"The zero part is {zero_formula.source!r}."] if zero_formula else []
            notes += original_source.get_read_notes([])
            raise FormulaError("\n".join([str(error), *notes])) from None
        check_compared_values(plan.comparisons, interpreter, source)
        columns = list(dict.fromkeys([*used_columns, *options.required_columns, *key_column_names]))
        return cls(
            terms,
            dot_columns,
            original_source,
            source,
            columns,
            options,
            columns_by_setting,
            env,
            lag_spec,
        )

    @cached_property
    def plan(self) -> FormulaPlan:
        """The cached plan of `terms`."""
        return FormulaPlan.from_terms(self.terms)

    def with_source(self, source: Source) -> BoundFormula:
        """Return a copy bound to `source`, which holds a subset of the rows of `self.source`.

        The `subset` option is cleared, because those rows already satisfy it.
        """
        options = replace(self.options, subset=None)
        return replace(self, original_source=source, source=source, options=options)

    def get_key_columns(self, setting: str) -> tuple[str, ...]:
        """Return the columns that the solver's `setting` names; empty if it names none."""
        return _as_tuple(self.keys.get(setting, ()))

    def _build_interpreter(self) -> Interpreter:
        imputed_columns: frozenset[str] = frozenset()
        if self.options.missing == "impute":
            imputed_columns = frozenset(
                find_imputable_predictors(self.terms, dict.fromkeys(self.columns))
            )
        return Interpreter(self.terms.formula, self.env, {}, imputed_columns)

    def build_row_filter(self, interpreter: Interpreter | None = None) -> RowFilter:
        """Return the filter that drops incomplete, zero-weight and zero-trial rows.

        Pass `interpreter` to share its fitted transforms with the filter.
        """
        auxiliary_columns = [*self.options.required_columns, *_flatten_key_columns(self.keys)]
        required_columns = RequiredColumns.from_plan(
            interpreter or self._build_interpreter(),
            self.plan,
            self.columns,
            auxiliary_columns,
        )
        row_filter = RowFilter(
            required_columns, self.options.missing, self.options.weights, self.options.freq_weights
        )
        response = self.terms.formula.response
        accepts_trials = TrialsResponse in self.accepted_responses
        if accepts_trials and isinstance(response, Call) and response.function == "cbind":
            has_trials = HasTrialsPredicate(self._build_interpreter(), response)
            return replace(row_filter, predicates=((NO_TRIALS_REASON, has_trials),))
        return row_filter

    def fit_design(self, strict: bool = True) -> tuple[BoundFormula, Design]:
        """Fit the encoding state on the used rows, and return `(bound_formula, design)`.

        The returned formula differs from `self` if columns that only `.` brought in were excluded
        for being empty, single-level factors or identifiers.

        Pass `strict=False` for a subset of the training rows, such as a fold, in which a factor
        may have a single level.
        """
        interpreter = self._build_interpreter()
        row_filter = self.build_row_filter(interpreter)
        try:
            # A quantile cut drops the rows at its open boundary, so it is fitted first.
            if quantile_cuts := self.plan.quantile_cuts:
                fit_transforms(quantile_cuts, UsedRows(self.source, row_filter), interpreter)
            rows = UsedRows(self.source, row_filter)
            fixed_effect_keys = self._fit_fixed_effect_keys(rows, interpreter)
            model_spec = fit_model_spec(
                self.plan,
                self.dot_columns,
                rows,
                interpreter,
                strict,
                self.accepted_responses,
                self.allow_saturation,
            )
        except UninformativeColumnsError as error:
            return self._exclude_columns(error.args[0]).fit_design()
        except IncompleteRowsError:
            implicit_names = find_implicit_columns(self.plan, self.dot_columns)
            implicit_columns = [name for name in self.columns if name in implicit_names]
            if not strict or not (empty_names := find_empty_columns(self.source, implicit_columns)):
                raise
            return self._exclude_columns(
                dict.fromkeys(empty_names, "has only missing values")
            ).fit_design()
        for indicator_call in list_indicator_calls(model_spec) if strict else ():
            indicator_call.check_selections()
        if fixed_effect_keys:
            model_spec = replace(
                model_spec, absorbed_effects=tuple(key.group_codes for key in fixed_effect_keys)
            )
        if self.terms.random_effects:
            random_groups = tuple(
                GroupKey.from_rows(
                    rows, partial(interpreter.evaluate_columns, effects[0].grouping_variables)
                ).group_codes
                for effects in self.terms.group_random_effects()
            )
            model_spec = replace(model_spec, random_groups=random_groups)
        if self.lag_spec is not None:
            # The rewritten terms name neither the lag periods nor anything inside an adstock.
            constants = {name: value for name, value in self.env.items() if not callable(value)}
            calls = list_calls(parse_formula(model_spec.formula).top_level_nodes)
            functions = {
                call.function: function
                for call in calls
                if callable(function := self.env.get(call.function))
            }
            model_spec = replace(
                model_spec, lag_spec=self.lag_spec, constants=constants, functions=functions
            )
        keys = self.fit_group_keys(rows, fixed_effect_keys)
        return self, Design(
            model_spec, rows, keys, self.excluded_columns, self.options.time and TIME_COLUMN
        )

    def _fit_fixed_effect_keys(self, rows: UsedRows, interpreter: Interpreter) -> list[GroupKey]:
        """Collect the levels of each fixed effect, and return one `GroupKey` per effect."""
        if not (absorbed_effects := self.terms.absorbed_effects):
            return []
        effect_nodes = [node for nodes in absorbed_effects for node in nodes]
        fit_transforms([*effect_nodes, *self.terms.slope_nodes], rows, interpreter)
        keys = [
            GroupKey.from_rows(rows, partial(interpreter.evaluate_columns, nodes))
            for nodes in absorbed_effects
        ]
        for nodes, key in zip(absorbed_effects, keys, strict=True):
            for node, levels in zip(nodes, key.group_codes.levels, strict=True):
                self._check_effect_is_discrete(node, levels)
        return keys

    def _check_effect_is_discrete(self, node: Node, levels: GroupLevels) -> None:
        """Raise `FormulaError` if a level is fractional and `node` is not an explicit factor."""
        if isinstance(levels, np.ndarray) or getattr(node, "function", None) in FACTOR_FUNCTIONS:
            return
        fractional_levels = (level for level in levels if isinstance(level, float) and level % 1)
        if fractional_level := next(fractional_levels, None):
            raise self.terms.formula.build_error(
                f"A fixed effect must be discrete, but {node.text} has the value "
                f"{fractional_level:g}.",
                node,
                "To estimate a slope, write it before the |. To treat each value as a level, "
                f"write factor({node.text}). {INSTRUMENTS_HINT}",
            )

    def fit_group_keys(
        self, rows: UsedRows, fixed_effect_keys: Sequence[GroupKey] = ()
    ) -> dict[str, GroupKey]:
        """Return a `GroupKey` for each solver setting in `keys`, and for the panel units.

        Multiway clustering gets one key per non-empty subset of its columns, in order of
        increasing size, named "cluster", "cluster 1", "cluster 2" and so on. A key in
        `fixed_effect_keys` on the same columns is reused, which saves a pass.
        """
        if not self.keys and not self.options.panel:
            return {}
        columns_by_key: dict[str, tuple[str, ...]] = {}
        for name, key_columns in (self.keys | {"panel": self.options.unit_column or ()}).items():
            dimensions = _as_tuple(key_columns)
            column_subsets = (
                column_subset
                for subset_size in range(len(dimensions))
                for column_subset in combinations(dimensions, subset_size + 1)
            )
            columns_by_key |= {
                f"{name} {index}" if index else name: column_subset
                for index, column_subset in enumerate(column_subsets)
            }
        existing_keys = {
            tuple(getattr(node, "name", "") for node in nodes): key
            for nodes, key in zip(self.terms.absorbed_effects, fixed_effect_keys, strict=False)
        }
        return {
            name: existing_keys.get(column_subset)
            or GroupKey.from_column_names(rows, column_subset)
            for name, column_subset in columns_by_key.items()
        }

    def _exclude_columns(self, reasons: Mapping[str, str]) -> BoundFormula:
        """Return a copy in which `.` omits the columns that are the keys of `reasons`."""
        dot_columns = tuple(name for name in self.dot_columns if name not in reasons)
        terms = expand_formula(self.terms.formula.source, dot_columns, allow_unencoded_terms=True)
        # Only a `.` can have put such a column in the zero part too.
        zero_terms = [
            keys
            for keys in self.terms.zero_terms
            if keys in terms.terms or keys not in self.terms.terms
        ]
        keys = dict.fromkeys(chain(terms.variables, *zero_terms))
        variables = {key: self.terms.variables[key] for key in keys}
        return replace(
            self,
            terms=replace(
                self.terms, terms=terms.terms, zero_terms=tuple(zero_terms), variables=variables
            ),
            dot_columns=dot_columns,
            columns=[name for name in self.columns if name not in reasons],
            excluded_columns={**self.excluded_columns, **reasons},
        )


def _resolve_key_columns(source: Source, name: str, value: object) -> _KeyColumns:
    """Return the column name for setting `name`, or a tuple of names for multiway clustering."""
    if name != "cluster":
        return attach_option_column(source, name, value)
    # The command line passes several columns as one comma-separated string.
    if isinstance(value, str) and value not in source.names:
        split_names = [part.strip() for part in value.split(",")]
        value = split_names if set(split_names) <= set(source.names) else value
    if not is_column_name_list(value, source):
        return attach_option_column(source, name, value)
    names = tuple(dict.fromkeys(map(normalize_unicode, value)))
    if not 1 <= len(names) <= MAX_CLUSTER_DIMENSIONS:
        raise SettingError(
            f"cluster must name 1 to {MAX_CLUSTER_DIMENSIONS} columns, not {len(names)}."
        )
    return names if len(names) > 1 else names[0]


def _as_tuple(columns: _KeyColumns) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else columns


def _flatten_key_columns(keys: Mapping[str, _KeyColumns]) -> list[str]:
    return [column for key_columns in keys.values() for column in _as_tuple(key_columns)]


def _is_column_reference(name: str, value: object, source: Source) -> bool:
    """Return whether the `value` of setting `name` refers to per-row data.

    `folds="loo"` means leave-one-out, unless `source` has a column of that name.
    """
    if name.endswith("folds") and isinstance(value, str) and value == "loo":
        return value in source.names
    return value is not None


def validate_env(env: Environment) -> dict[str, object]:
    """Return a copy of `env` with NumPy scalars as Python scalars and sequences as tuples.

    Raise `SettingError` unless `env` is a mapping whose values are callables, None, scalars or
    1-D sequences of numbers or strings.
    """

    def validate_constant(name: str, value: object) -> object:
        if callable(value) or value is None or type(value) in (str, int, float, bool):
            return value
        array = np.asarray(list(value) if isinstance(value, range | set) else value)
        if array.ndim > 1 or not all(
            isinstance(element, str | int | float) for element in array.ravel().tolist()
        ):
            raise SettingError(
                f"env[{name!r}] must be a function, a number, a string or a list of numbers or "
                f"strings, not {type(value).__name__}."
            )
        return tuple(array.tolist()) if array.ndim else array.item()

    if not isinstance(env, Mapping):
        raise SettingError(
            f"env must map names to constants or functions, but has type {type(env).__name__}."
        )
    return {name: validate_constant(name, value) for name, value in env.items()}
