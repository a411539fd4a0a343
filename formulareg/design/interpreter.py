"""Evaluation of expression trees on batches of rows. Formula text is never executed as Python."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from formulareg.data.columns import Batch, Column
from formulareg.data.conversion import from_pandas
from formulareg.design.formula_functions import (
    CONSTANTS,
    FACTOR_FUNCTIONS,
    FUNCTIONS,
    STATEFUL_TRANSFORMS,
    get_signature,
    has_labels,
    is_cut_at_quantiles,
    is_keyword_value,
    iter_names,
    resolve_builtin_name,
)
from formulareg.design.transforms import arithmetic, levels
from formulareg.design.transforms.accumulators import StatefulTransform, Transform
from formulareg.design.transforms.scaling import CutTransform
from formulareg.design.unknown_functions import build_unknown_function_error
from formulareg.errors import FormulaError, FormulaRegError
from formulareg.formula.shifts import MISSING_VALUE_FUNCTIONS
from formulareg.formula.tree import (
    Call,
    Chain,
    Formula,
    Literal,
    Name,
    Node,
    Ones,
    Parenthesized,
    Unary,
)
from formulareg.messages import find_close_matches, format_suggestion
from formulareg.migration_hints import SMOOTH_DF_HINT
from formulareg.runtime.arrays import combine_masks
from formulareg.type_aliases import Environment, FloatArray, MaskArray


@dataclass(frozen=True)
class Interpreter:
    """A tree-walking evaluator for the expressions of one formula.

    A name resolves to a column first, then to an entry of `env`, then to a built-in constant.

    Attributes
    ----------
    formula : Formula
        The parsed formula, which locates errors in its source text.
    env : mapping
        The user's constants and functions. The functions shadow built-in ones.
    fitted_transforms : dict of str to Transform
        The fitted stateful transforms, keyed by the text of the call or by the node key of an
        imputed column. Fitting fills it in place.
    imputed_columns : frozenset of str
        The columns whose missing values are imputed wherever the formula reads them.
    """

    formula: Formula
    env: Environment
    fitted_transforms: dict[str, Transform]
    imputed_columns: frozenset[str] = frozenset()

    def iter_columns(self, node: Node, available_columns: Collection[str]) -> Iterator[str]:
        """Iterate over the columns that `node` reads, with repeats, as `list_columns` does."""
        return iter(self.list_columns(iter_names(node), available_columns))

    def list_columns(self, names: Iterable[Name], available_columns: Collection[str]) -> list[str]:
        """Return the columns that `names` refer to, with repeats.

        Raise `FormulaError` for a name that is neither in `available_columns` nor a constant.
        """
        columns = []
        for name in names:
            if name.name in available_columns:
                columns.append(name.name)
            elif not self._is_constant(name):
                hint = format_suggestion(name.name, available_columns)
                if not find_close_matches(name.name, available_columns):
                    hint += " To use a Python variable, pass it in env=."
                raise self.formula.build_error(f"Unknown column {name.name!r}.", name, hint.strip())
        return columns

    def _is_constant(self, node: Name) -> bool:
        return (
            node.name in self.env and not callable(self.env[node.name])
        ) or node.text in CONSTANTS

    def get_stateful_transform(
        self, node: Node
    ) -> Callable[..., StatefulTransform[Transform]] | None:
        """Return the function that fits the stateful transform called by `node`, or None."""
        if not isinstance(node, Call) or callable(self.env.get(node.function)):
            return None
        if node.function in FACTOR_FUNCTIONS and has_labels(node):
            return levels.fit_labeled_factor
        return STATEFUL_TRANSFORMS.get(resolve_builtin_name(node.function))

    def has_stateful_transform(self, node: Node) -> bool:
        """Return whether `node` or any of its descendants calls a stateful transform."""
        return any(map(self.get_stateful_transform, node.iter_nodes()))

    def evaluate_column(self, node: Node, batch: Batch) -> Column:
        """Evaluate `node` on `batch`, and raise `FormulaError` if the result is a constant."""
        value = self.evaluate_node(node, batch)
        if not isinstance(value, Column):
            raise self.formula.build_error(
                f"A column is required here, but {node.text} is a constant.", node
            )
        return value

    def evaluate_columns(self, nodes: Sequence[Node], batch: Batch) -> list[Column]:
        """Return the column that each of `nodes` evaluates to on `batch`."""
        return [self.evaluate_column(node, batch) for node in nodes]

    def evaluate_node(self, node: Node, batch: Batch) -> object:
        """Return the value of `node` on `batch`: a `Column` or a constant.

        The stateful transforms in `node` must already be fitted.
        """
        if isinstance(node, Name):
            if node.name in self.imputed_columns and (
                imputer := self.fitted_transforms.get(node.key)
            ):
                return imputer.apply_to_columns(batch.columns[node.name])
            if node.name in batch.columns:
                return batch.columns[node.name]
            return self.env[node.name] if node.name in self.env else CONSTANTS[node.text]
        if isinstance(node, Literal):
            return node.value
        if isinstance(node, Ones):
            return Column("number", np.ones(len(batch), int))
        if isinstance(node, Call):
            return self._evaluate_call(node, batch)
        values = [self.evaluate_node(child, batch) for child in node.children]
        if isinstance(node, Chain):
            result = values[0]
            for operator, value in zip(node.operators, values[1:], strict=True):
                result = self.call_at_node(
                    node, arithmetic.apply_binary_operator, operator, result, value
                )
            return result
        if isinstance(node, Unary):
            return self.call_at_node(
                node, arithmetic.apply_unary_operator, node.operator, values[0]
            )
        if isinstance(node, Parenthesized):
            return values[0]
        raise self.formula.build_error(
            '"." expands to the remaining columns as terms, so it cannot be inside a function '
            "call.",
            node,
        )

    def call_at_node[**P, T](
        self, node: Node, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `function`, and re-raise a `FormulaRegError` as a `FormulaError` at `node`."""
        try:
            return function(*args, **kwargs)
        except FormulaRegError as error:
            raise self.formula.build_error(str(error), node) from error.__cause__

    def to_float64(self, node: Node, column: Column) -> FloatArray:
        """Return `column.to_float64()`, or raise its error as a `FormulaError` at `node`."""
        try:
            return column.to_float64()
        except FormulaRegError as error:
            raise self.formula.build_error(str(error), node) from None

    def evaluate_arguments(self, node: Call, batch: Batch) -> list[object]:
        """Return the values of the positional and keyword arguments of `node`, in source order."""
        return [self.evaluate_argument(node, index, batch) for index in range(len(node.children))]

    def evaluate_argument(self, node: Call, index: int, batch: Batch) -> object:
        """Return the value of argument `index` of the call `node`.

        A column passed to one of `MISSING_VALUE_FUNCTIONS` carries the missing-value mask that its
        expression has before imputation.
        """
        child = node.children[index]
        if is_keyword_value(node, index):
            return CONSTANTS.get(child.text, child.text)
        value = self.evaluate_node(child, batch)
        if node.function in MISSING_VALUE_FUNCTIONS and isinstance(value, Column):
            raw_interpreter = replace(self, imputed_columns=frozenset())
            return replace(value, missing_mask=compute_missing_mask(raw_interpreter, child, batch))
        return value

    def apply_function[T](
        self, node: Call, function: Callable[..., T], values: Sequence[object]
    ) -> T:
        """Call the built-in `function` with `values`, the evaluated arguments of `node`.

        Keywords are lowercased and their dots become underscores, so `na.rm` is passed as `na_rm`.
        Raise `FormulaError` if the arguments do not match the signature.
        """
        args, kwargs = [], {}
        for keyword, value in zip(node.keywords, values, strict=True):
            if keyword is None:
                args.append(value)
            else:
                kwargs[keyword.lower().replace(".", "_")] = value
        try:
            return self.call_at_node(node, function, *args, **kwargs)
        except TypeError:
            self._check_signature(node, function, args, kwargs)
            raise

    def _check_signature(
        self,
        node: Call,
        function: Callable[..., object],
        args: list[object],
        kwargs: dict[str, object],
    ) -> None:
        """Raise `FormulaError` if `args` and `kwargs` do not bind to `function`."""
        signature = get_signature(function)
        valid_names = [name for name in signature.parameters if name not in ("x", "args", "items")]
        if unknown_names := [name for name in kwargs if name not in signature.parameters]:
            message = f"{node.function} has no option {unknown_names[0]!r}."
            is_smooth_df = unknown_names[0] == "df" and node.function in ("s", "te")
            hint = (
                SMOOTH_DF_HINT if is_smooth_df else format_suggestion(unknown_names[0], valid_names)
            )
            raise self.formula.build_error(message, node, hint) from None
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            hint = (
                f"For the elementwise {node.function}imum, use p{node.function}."
                if node.function in ("min", "max")
                else ""
            )
            raise self.formula.build_error(f"{node.function}: {error}.", node, hint) from None

    def _evaluate_call(self, node: Call, batch: Batch) -> object:
        if node.text in self.fitted_transforms:
            columns = (
                value for value in self.evaluate_arguments(node, batch) if isinstance(value, Column)
            )
            return self.call_at_node(
                node, self.fitted_transforms[node.text].apply_to_columns, *columns
            )
        if callable(user_function := self.env.get(node.function)):
            return self.call_at_node(
                node,
                _call_user_function,
                user_function,
                node,
                self.evaluate_arguments(node, batch),
                len(batch),
            )
        if function := FUNCTIONS.get(resolve_builtin_name(node.function)):
            return self.apply_function(node, function, self.evaluate_arguments(node, batch))
        raise build_unknown_function_error(self.formula, node, self.env)


def _call_user_function(
    function: Callable[..., Any], node: Call, values: list[object], row_count: int
) -> object:
    """Call a function from `env`, passing columns as NumPy arrays, and wrap its result.

    A result of shape (row_count,) becomes a column, and one of shape (row_count, k) a matrix
    column. A scalar is accepted only if no argument is a column. Raise `FormulaError` for any other
    result, or if `function` raises.
    """
    raw_values = [value.to_numpy() if isinstance(value, Column) else value for value in values]
    arguments = list(zip(node.keywords, raw_values, strict=True))
    try:
        result = function(
            *(argument for key, argument in arguments if not key),
            **{key: argument for key, argument in arguments if key},
        )
    except Exception as error:
        raise FormulaError(f"{node.function} raised {type(error).__name__}: {error}") from error
    if not any(isinstance(value, Column) for value in values) and np.isscalar(result):
        return np.asarray(result).item()
    if np.ndim(result) not in (1, 2) or len(result) != row_count:
        raise FormulaError(
            f"{node.function} must return one value for each of the {row_count:,} rows, but "
            f"returned shape {np.shape(result)}."
        )
    if np.ndim(result) == 2:
        matrix = np.asarray(result, dtype=np.float64).T
        return Column("matrix", matrix, range(1, len(matrix) + 1))
    return from_pandas(pd.Series(result, name=node.text))


def compute_missing_mask(interpreter: Interpreter, node: Node, batch: Batch) -> MaskArray | None:
    """Return a boolean mask, of shape (n_rows,), of the rows where `node` is missing.

    None means that no row is missing. A missing operand makes the result missing, except in
    `MISSING_VALUE_FUNCTIONS`, calls with `na.rm=TRUE`, the unselected branch of `ifelse`, and `&`
    or `|` when the other operand determines the result.

    The mask selects the rows on which transforms are fitted, so it must not require fitted state:
    where a stateful transform would have to be evaluated, any missing operand counts. Quantile
    cuts are the exception, and add the rows at their open boundary once they are fitted.
    """
    if isinstance(node, Name):
        if node.name not in batch.columns:
            return np.ones(len(batch), bool) if node.text == "NA" else None
        is_imputed = node.name in interpreter.imputed_columns
        return None if is_imputed else batch.columns[node.name].missing_mask
    if isinstance(node, Call) and node.function in MISSING_VALUE_FUNCTIONS:
        return None
    child_masks = [compute_missing_mask(interpreter, child, batch) for child in node.children]
    if is_cut_at_quantiles(node) and isinstance(
        cut := interpreter.fitted_transforms.get(node.text), CutTransform
    ):
        child_masks.append(
            cut.is_at_open_boundary(interpreter.evaluate_column(node.children[0], batch))
        )
    if (missing_mask := combine_masks(child_masks)) is None:
        return None
    if isinstance(node, Call) and _has_na_rm(interpreter, node, batch):
        if interpreter.get_stateful_transform(node):
            return None
    elif isinstance(node, Call) and node.function == "ifelse" and len(child_masks) == 3:
        return _compute_ifelse_missing_mask(interpreter, node.children[0], child_masks, batch)
    elif not (isinstance(node, Chain) and node.operators[0] in "&|"):
        return missing_mask
    # With na.rm, `&` or `|`, only evaluation shows whether a missing operand propagates.
    if interpreter.has_stateful_transform(node):
        return missing_mask
    return np.asarray(
        missing_mask & np.isnan(interpreter.evaluate_column(node, batch).to_float64())
    )


def _has_na_rm(interpreter: Interpreter, call: Call, batch: Batch) -> bool:
    if "na.rm" not in call.keywords:
        return False
    return interpreter.evaluate_argument(call, call.keywords.index("na.rm"), batch) is True


def _compute_ifelse_missing_mask(
    interpreter: Interpreter, condition: Node, child_masks: list[MaskArray | None], batch: Batch
) -> MaskArray | None:
    """Return a mask of the rows where `condition` or the branch that it selects is missing."""
    if interpreter.has_stateful_transform(condition):
        return combine_masks(child_masks)
    condition_missing, then_missing, else_missing = (
        False if missing_mask is None else missing_mask for missing_mask in child_masks
    )
    is_true = interpreter.to_float64(condition, interpreter.evaluate_column(condition, batch)) != 0
    return np.asarray(condition_missing | np.where(is_true, then_missing, else_missing))
