"""Fitting of a `ModelSpec` to the training rows.

Each stateful transform, imputed column and variable is fitted by a job: a generator that yields
a task for each pass over the data. All jobs that are ready share a pass, so the number of passes
grows with the nesting depth of the formula and not with its length.
"""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from formulareg.data.columns import MISSING_VALUE_TOKENS, Batch, Column, Level
from formulareg.design.factors import FactorCoding, ObservedLevels
from formulareg.design.formula_functions import STATEFUL_TRANSFORMS, get_signature, iter_names
from formulareg.design.interpreter import Interpreter, compute_missing_mask
from formulareg.design.plan import FormulaPlan, find_numeric_variables, list_calls
from formulareg.design.response.detection import choose_response_type, should_collect_levels
from formulareg.design.response.response_types import (
    NUMERIC_RESPONSES,
    NumericResponse,
    ResponseType,
)
from formulareg.design.rows.row_filter import LARGE_BATCH_ROWS, UsedRows, sample_evenly
from formulareg.design.spec.imputation import (
    add_missing_indicators,
    find_imputable_predictors,
    find_numeric_columns,
)
from formulareg.design.spec.layout import get_subterms
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.design.term_columns import VariableEncoding
from formulareg.design.transforms.accumulators import RawColumnRequest, StatefulTransform, Transform
from formulareg.design.transforms.missing import ImputeTransform
from formulareg.design.transforms.smooths import select_smooths
from formulareg.errors import FormulaError
from formulareg.formula.terms import Terms
from formulareg.formula.tree import Call, Name, Node, format_column_key, quote_name
from formulareg.messages import format_count
from formulareg.runtime.arrays import Array, combine_masks
from formulareg.runtime.threads import limit_blas_threads
from formulareg.type_aliases import MaskArray

type _BatchTask = Callable[[Batch], object]
# A job yields a task to run on each batch in the next pass, and is sent the merged result.
# It yields None to skip a pass while it waits for another job.
_FitJob = Generator[_BatchTask | None, Any]

_ELEMENTWISE_HINTS = {
    "min": "For the elementwise minimum, use pmin.",
    "max": "For the elementwise maximum, use pmax.",
}
_BOOLEAN_CODING = FactorCoding((False, True))
_NUMERIC_ENCODING = ("",)  # one column, whose label has no suffix


class UninformativeColumnsError(Exception):
    """Signals that columns included only through `.` are empty, constant or identifiers.

    `args[0]` maps each column name to the reason. The caller excludes the columns and refits.
    """


class NotFiniteError(Exception):
    """Signals a non-finite value during a pass. `explain_not_finite` locates its source."""


def fit_model_spec(
    plan: FormulaPlan,
    dot_columns: tuple[str, ...],
    rows: UsedRows,
    interpreter: Interpreter,
    strict: bool,
    accepted_responses: Collection[type[ResponseType]],
    allow_saturation: bool,
) -> ModelSpec:
    """Fit the transforms, imputers and factor codings of `plan`, and return the `ModelSpec`.

    Parameters
    ----------
    plan : FormulaPlan
        The plan of the expanded formula.
    dot_columns : tuple of str
        The columns that `.` expands to.
    rows : UsedRows
        The training rows.
    interpreter : Interpreter
        Evaluates the formula. Its `fitted_transforms` is updated in place.
    strict : bool
        False for a resample such as a fold, in which a factor may have a single level or lack its
        declared reference, and an imputed column may be empty.
    accepted_responses : collection of type
        The types of response that the solver accepts.
    allow_saturation : bool
        Whether to accept a factor with a different level for every observation.

    Raises
    ------
    UninformativeColumnsError
        If columns included only through `.` must be excluded.
    FormulaError
        If the response, a variable or a call is invalid for these rows.
    """
    terms = plan.terms
    fitter = _SpecFitter(
        rows, interpreter, plan.calls, strict, find_implicit_columns(plan, dot_columns)
    )
    fitter.accepted_responses, fitter.allow_saturation = accepted_responses, allow_saturation
    by_groups: dict[str, FactorCoding] = {}
    jobs = [
        *fitter.iter_imputation_jobs(terms),
        *fitter.iter_call_jobs(),
        *fitter.iter_variable_jobs(plan),
    ]
    jobs += [fitter.fit_by_levels(node, by_groups) for node in terms.by]
    try:
        if jobs:
            fitter.run(jobs)
    except FormulaError as error:
        if rows.is_mostly_dropped:  # the dropped rows are the likely cause
            raise FormulaError("\n".join([str(error), *rows.describe_dropped_rows()])) from None
        raise
    # Exclude identifiers first: their missing values can drop so many rows that other columns
    # appear constant.
    if uninformative_columns := fitter.identifier_columns or fitter.constant_columns:
        raise UninformativeColumnsError(uninformative_columns)
    if fitter.indicator_columns:
        names = find_imputable_predictors(terms, fitter.indicator_columns)
        terms = add_missing_indicators(terms, list(names.values()))
    variable_encodings = {
        key: fitter.variable_encodings.get(key, _BOOLEAN_CODING) for key in terms.variables
    }
    env, used_names = interpreter.env, plan.names
    called_functions = {call.function for call in plan.calls}
    smooth_keys = tuple(select_smooths(interpreter.fitted_transforms))
    model_spec = ModelSpec(
        terms,
        get_subterms(terms, variable_encodings, smooth_keys),
        dot_columns,
        {name: kind for name, kind in rows.column_types.items() if name in used_names},
        {name: value for name, value in env.items() if name in used_names and not callable(value)},
        interpreter.fitted_transforms,
        variable_encodings,
        {
            name: column.timezone
            for name, column in rows.first_batch.columns.items()
            if column.timezone and name in used_names
        },
        {
            name: value
            for name, value in env.items()
            if name in called_functions and callable(value)
        },
        by_groups=tuple(by_groups[node.text] for node in terms.by),
        response_type=fitter.response_type,
    )
    return model_spec.set_instruments(fitter.variable_encodings)


def fit_transforms(nodes: list[Node], rows: UsedRows, interpreter: Interpreter) -> None:
    """Fit the stateful transforms in `nodes` and add them to `interpreter.fitted_transforms`."""
    fitter = _SpecFitter(rows, interpreter, list_calls(nodes))
    fitter.run(list(fitter.iter_call_jobs()))


def find_implicit_columns(plan: FormulaPlan, dot_columns: tuple[str, ...]) -> set[str]:
    """Return the members of `dot_columns` that the predictors do not name explicitly."""
    return set(dot_columns) - plan.predictor_names


class _SpecFitter:
    """Creates and runs the fitting jobs of a formula, and collects their results.

    Attributes
    ----------
    identifier_columns, constant_columns : dict of str to str
        The implicit columns with a level per observation or a single level, each with its reason.
    stateful_keys : set of str
        The keys in `fitted_transforms` of the stateful calls and the imputed columns.
    indicator_columns : set of str
        The imputed numeric columns that have missing values, and so need an `is.na` term.
    sample_batch : Batch
        A few rows on which to evaluate an expression to find its type.
    """

    def __init__(
        self,
        rows: UsedRows,
        interpreter: Interpreter,
        calls: list[Call],
        strict: bool = True,
        implicit_columns: Collection[str] = (),
    ) -> None:
        self.rows, self.interpreter, self.calls = rows, interpreter, calls
        self.stateful_calls = list(filter(interpreter.get_stateful_transform, calls))
        self.stateful_keys = {call.key for call in self.stateful_calls}
        self.stateful_keys.update(map(format_column_key, interpreter.imputed_columns))
        self.strict, self.implicit_columns = strict, implicit_columns
        self.fitted_transforms = interpreter.fitted_transforms
        self.identifier_columns: dict[str, str] = {}
        self.constant_columns: dict[str, str] = {}
        self.indicator_columns: set[str] = set()
        self.variable_encodings: dict[str, VariableEncoding] = {}
        self.allow_saturation = False
        self.accepted_responses: Collection[type[ResponseType]] = NUMERIC_RESPONSES
        self.response_type: ResponseType = NumericResponse()
        self.sample_batch = sample_evenly(rows.first_batch)

    def iter_imputation_jobs(self, terms: Terms) -> Iterator[_FitJob]:
        """Yield a job for each predictor column that `missing="impute"` fills."""
        if imputed_columns := self.interpreter.imputed_columns:
            factor_columns = {
                name
                for name in imputed_columns
                if self.rows.column_types[name] in ("factor", "boolean")
            }
            numeric_columns = find_numeric_columns(terms, factor_columns)
            for name, node in find_imputable_predictors(terms, imputed_columns).items():
                yield self._fit_imputer(node, "impute" if name in numeric_columns else "addNA")

    def iter_call_jobs(self) -> Iterator[_FitJob]:
        """Yield a job for each distinct call of an unfitted transform or a user function."""
        for call in self.calls:
            if call.key in self.fitted_transforms:
                continue
            if call.key in self.stateful_keys:
                yield self._fit_transform(call)
            elif callable(self.interpreter.env.get(call.function)):
                yield self._check_user_function(call)

    def iter_variable_jobs(self, plan: FormulaPlan) -> Iterator[_FitJob]:
        """Yield a job for the response and each variable, unless `plan` shows it to be numeric."""
        interpreter, terms = self.interpreter, plan.terms
        numeric_columns = [
            name
            for name, column in self.sample_batch.columns.items()
            if column.kind == "number"
            and not column.parse_error
            and name not in interpreter.imputed_columns
        ]
        numeric_keys = find_numeric_variables(plan, tuple(numeric_columns), tuple(interpreter.env))
        self.variable_encodings |= dict.fromkeys(numeric_keys, _NUMERIC_ENCODING)
        is_categorical = NumericResponse not in self.accepted_responses
        if (response := terms.formula.response) and (
            is_categorical or response.key not in numeric_keys
        ):
            yield self._fit_response(response)
        for key, node in (terms.variables | terms.instrument_variables).items():
            if key not in numeric_keys:
                yield self._fit_variable(key, node)

    def fit_by_levels(self, node: Node, codings: dict[str, FactorCoding]) -> _FitJob:
        """Collect the levels of the `by` variable `node` into `codings[node.text]`."""
        yield from self._wait_until_fitted(node)
        levels = (yield partial(_collect_levels, self.interpreter, node)).list_ordered_levels()
        codings[node.text] = FactorCoding.from_levels(
            levels, self.interpreter.evaluate_column(node, self.sample_batch)
        )

    @np.errstate(all="ignore")
    def run(self, jobs: list[_FitJob]) -> None:
        """Run `jobs` to completion, with one pass over the rows for each round of their tasks."""
        job_inputs: dict[_FitJob, object] = dict.fromkeys(jobs)
        while job_inputs:
            job_tasks = {}
            for job, job_input in job_inputs.items():
                try:
                    job_tasks[job] = job.send(job_input)
                except StopIteration:
                    continue
            tasks = [task for task in job_tasks.values() if task]
            try:
                task_results = iter(self.rows.reduce(partial(_run_tasks, tasks)) if tasks else ())
            except NotFiniteError:
                arguments = (child for call in self.stateful_calls for child in call.children)
                ready_nodes = list(filter(self._is_ready, arguments))
                raise explain_not_finite(self.interpreter, ready_nodes, self.rows) from None
            job_inputs = {
                job: next(task_results) if task else None for job, task in job_tasks.items()
            }

    def _is_ready(self, node: Node) -> bool:
        """Return whether every transform and imputer within `node` has been fitted."""
        return all(
            descendant.key in self.fitted_transforms
            for descendant in node.iter_nodes()
            if descendant.key in self.stateful_keys
        )

    def _wait_until_fitted(self, *nodes: Node) -> _FitJob:
        while self.stateful_keys and not all(map(self._is_ready, nodes)):
            yield None

    def _fit_transform(self, call: Call) -> _FitJob:
        yield from self._wait_until_fitted(*call.children)
        interpreter = self.interpreter
        stateful_transform = interpreter.get_stateful_transform(call)
        assert stateful_transform is not None
        values = interpreter.evaluate_arguments(call, self.sample_batch)
        if not values or not isinstance(values[0], Column):
            raise interpreter.formula.build_error(
                f"The first argument of {call.function} must be a column.", call
            )
        # A transform takes either one column, named `x`, or any number of them as *args.
        is_variadic = next(iter(get_signature(stateful_transform).parameters)) != "x"
        for index, (value, keyword) in enumerate(zip(values, call.keywords, strict=True)):
            is_data = not index or (keyword is None and is_variadic)
            if isinstance(value, Column) and not is_data:
                hint = _ELEMENTWISE_HINTS.get(call.function, "")
                message = f"This argument of {call.function} must be a constant, not a column."
                raise interpreter.formula.build_error(message, call.children[index], hint)
        self.fitted_transforms[call.text] = yield from _run_transform_fit(
            interpreter, call, stateful_transform, values
        )

    def _fit_imputer(self, name: Name, function: str) -> _FitJob:
        """Fit `function`, which is "impute" or "addNA", to the raw column `name`."""
        call = Call(f"{function}({name.text})", name.span, (name,), function, (None,))
        raw_interpreter = replace(self.interpreter, imputed_columns=frozenset())
        column = self.sample_batch.columns[name.name]
        if column.parse_error and function == "impute":
            raise raw_interpreter.formula.build_error(column.parse_error, name)
        missing_count, row_count = yield partial(_count_missing, name.name)
        if missing_count == row_count and self.strict:
            if name.name not in self.implicit_columns:
                raise raw_interpreter.formula.build_error(
                    f"{name.text} is missing in every row used.", name
                )
            raise UninformativeColumnsError({name.name: "has only missing values"})
        if missing_count == row_count and function == "impute":
            # The column is empty in this fold, so it is constant whatever the fill value.
            self.fitted_transforms[name.key] = ImputeTransform(0.0)
            return
        self.fitted_transforms[name.key] = yield from _run_transform_fit(
            raw_interpreter, call, STATEFUL_TRANSFORMS[function], [column]
        )
        if missing_count and function == "impute":
            self.indicator_columns.add(name.name)

    def _check_user_function(self, call: Call) -> _FitJob:
        """Raise `FormulaError` if the value of `call` in one row depends on the other rows.

        Such a function would give results that depend on the batching. The check evaluates up to
        32 rows together, and compares with the same rows reversed and one at a time.
        """
        yield from self._wait_until_fitted(call)
        sample = self.sample_batch.take_rows(
            np.unique(np.linspace(0, len(self.sample_batch) - 1, 32).astype(int))
        )
        if not isinstance(full_result := self.interpreter.evaluate_node(call, sample), Column):
            return
        row_indices = np.arange(len(sample))
        for subset_indices in (row_indices[::-1], *row_indices[:, None]):
            try:
                subset_result = self.interpreter.evaluate_column(
                    call, sample.take_rows(subset_indices)
                )
                is_consistent = _is_close(
                    subset_result.to_numpy(), full_result.take_rows(subset_indices).to_numpy()
                )
            except FormulaError:
                is_consistent = False
            if not is_consistent:
                raise self.interpreter.formula.build_error(
                    f"{call.function} must be elementwise, but its value in one row depends on "
                    "other rows.",
                    call,
                    "Use a built-in transform such as scale() or mean(), or add the column to the "
                    "data first.",
                )

    def _fit_response(self, node: Node) -> _FitJob:
        """Set `response_type`, or raise `FormulaError` if the solver does not accept it."""
        yield from self._wait_until_fitted(node)
        column = self.interpreter.evaluate_column(node, self.sample_batch)
        levels = None
        if should_collect_levels(column, self.accepted_responses):
            if column.parse_error:
                raise self.interpreter.formula.build_error(column.parse_error, node)
            levels = (yield partial(_collect_levels, self.interpreter, node)).list_ordered_levels()
        self.response_type = choose_response_type(
            self.interpreter, column, levels, self.accepted_responses, self.strict
        )

    def _fit_variable(self, key: str, node: Node) -> _FitJob:
        """Set `variable_encodings[key]`, unless `node` is an uninformative implicit column."""
        yield from self._wait_until_fitted(node)
        interpreter, build_error = self.interpreter, self.interpreter.formula.build_error
        column = interpreter.evaluate_column(node, self.sample_batch)
        if column.parse_error:
            raise build_error(column.parse_error, node)
        if column.kind == "boolean":
            self.variable_encodings[key] = _BOOLEAN_CODING
        elif column.kind == "matrix":
            self.variable_encodings[key] = tuple(f"[{label}]" for label in column.levels)
        elif column.kind != "factor":
            self.variable_encodings[key] = _NUMERIC_ENCODING
        else:
            levels = (yield partial(_collect_levels, interpreter, node)).list_ordered_levels()
            if not levels:
                raise explain_not_finite(interpreter, [node], self.rows)
            if self.strict and isinstance(node, Name) and node.name in self.implicit_columns:
                if len(levels) == self.rows.nobs:
                    self.identifier_columns[node.name] = "has a different level in every row"
                    return
                if len(levels) == 1:
                    self.constant_columns[node.name] = f"has one level, {levels[0]!r}"
                    return
            if self.strict and len(levels) == 1:
                raise build_error(
                    f"{node.text} has one level, {levels[0]!r}, in the rows used. A factor "
                    "requires at least two.",
                    node,
                )
            if self.strict and len(levels) == self.rows.nobs and not self.allow_saturation:
                hint = (
                    "It appears to be an identifier. Remove it from the formula, or make it the "
                    "index."
                )
                raise build_error(f"{node.text} has a different level in every row.", node, hint)
            if isinstance(node, Name) and (marker := _find_missing_marker(levels)) is not None:
                hint = (
                    f"Read the file with fr.read, or write C({quote_name(node.name)}) for a factor."
                )
                raise build_error(
                    f"{node.text} contains numbers stored as text, mixed with {marker!r}.",
                    node,
                    hint,
                )
            self.variable_encodings[key] = interpreter.call_at_node(
                node, FactorCoding.from_levels, levels, column, self.strict
            )


def _run_transform_fit(
    interpreter: Interpreter,
    call: Call,
    stateful_transform: Callable[..., StatefulTransform[Transform]],
    values: Sequence[object],
) -> Generator[_BatchTask, object, Transform]:
    """Run the generator of a stateful transform, and return the fitted `Transform`.

    Each statistic that the generator requests is yielded as a task on a batch, and the merged
    accumulator is sent back to it.
    """
    fit_generator = interpreter.apply_function(call, stateful_transform, values)
    accumulator = None
    try:
        while True:
            request = interpreter.call_at_node(call, fit_generator.send, accumulator)
            accumulator = yield partial(_accumulate_batch, interpreter, call, request)
            if accumulator is None:
                raise interpreter.formula.build_error(
                    "Every value is missing in the rows used.", call
                )
    except StopIteration as stop:
        return cast(Transform, stop.value)


def _count_missing(name: str, batch: Batch) -> tuple[int, int]:
    """Return the number of missing values in column `name`, and the number of rows in `batch`."""
    missing_mask = batch.columns[name].missing_mask
    return 0 if missing_mask is None else int(missing_mask.sum()), len(batch)


@np.errstate(all="ignore")
def _run_tasks(tasks: list[_BatchTask], batch: Batch) -> tuple[object, ...]:
    """Return the result of each of `tasks` on `batch`, so that they share one pass."""
    with limit_blas_threads() if len(batch) > LARGE_BATCH_ROWS else nullcontext():
        return tuple([task(batch) for task in tasks])


def _accumulate_batch(
    interpreter: Interpreter,
    call: Call,
    request: Callable[..., object] | RawColumnRequest,
    batch: Batch,
) -> object:
    """Return the accumulator that `request` computes from the column arguments of `call`.

    Rows with a missing argument are skipped, except for a `RawColumnRequest`. Return None if no
    row remains, and raise `NotFiniteError` if a numeric argument is not finite.
    """
    missing_mask = combine_masks(
        compute_missing_mask(interpreter, child, batch) for child in call.children
    )
    if missing_mask is not None and not isinstance(request, RawColumnRequest):
        batch = batch.take_rows(np.flatnonzero(~missing_mask))
    if not len(batch):
        return None
    columns = [
        value for value in interpreter.evaluate_arguments(call, batch) if isinstance(value, Column)
    ]
    if isinstance(request, RawColumnRequest):
        return interpreter.call_at_node(
            call, request.accumulate, *columns, frequencies=batch.frequencies
        )
    numeric_arrays = [interpreter.to_float64(call, column) for column in columns]
    if not all(np.isfinite(value).all() for value in numeric_arrays):
        raise NotFiniteError
    return request(*numeric_arrays, frequencies=batch.frequencies)


def _collect_levels(interpreter: Interpreter, node: Node, batch: Batch) -> ObservedLevels:
    factor = interpreter.evaluate_column(node, batch).factor
    if factor.has_unmatched_values:
        raise interpreter.formula.build_error(str(factor.parse_error), node)
    return ObservedLevels.from_factor(factor)


def _is_close(first: Array, second: Array) -> bool:
    if first.shape != second.shape or object in (first.dtype, second.dtype):
        return np.array_equal(first, second)
    return np.allclose(first, second, rtol=1e-9, atol=0, equal_nan=True)


def _find_missing_marker(levels: list[Level]) -> str | None:
    """Return the token for missing values that turned a numeric column into text, or None.

    A factor with at most 10 levels is taken to be categorical, even if the levels are numbers.
    """
    if len(levels) <= 10 or not (
        markers := {level for level in levels if str(level).lower() in MISSING_VALUE_TOKENS}
    ):
        return None
    try:
        np.array([level for level in levels if level not in markers], dtype=float)
    except ValueError:
        return None
    return str(min(markers))


def explain_not_finite(interpreter: Interpreter, nodes: list[Node], rows: UsedRows) -> FormulaError:
    """Build the error that names the first of `nodes` with non-finite values in `rows`.

    This takes one pass. If all of `nodes` are finite, the error reports overflow.
    """

    def count_batch(batch: Batch) -> tuple[int, ...]:
        with np.errstate(all="ignore"):
            return tuple(
                _count_not_finite(
                    interpreter.evaluate_node(node, batch),
                    compute_missing_mask(interpreter, node, batch),
                )
                for node in nodes
            )

    for node, not_finite_count in zip(nodes, rows.reduce(count_batch), strict=True):
        if not_finite_count:
            is_bare_value = not node.children or not any(iter_names(node))
            hint = (
                ""
                if is_bare_value
                else "Check for division by zero, and for a logarithm or root outside its domain."
            )
            message = f"{node.text} is not finite in {format_count(not_finite_count, 'row')}."
            return interpreter.formula.build_error(message, node, hint)
    return FormulaError(
        "The design matrix overflows floating point. Rescale the columns with the largest values."
    )


def _count_not_finite(value: object, missing_mask: MaskArray | None) -> int:
    if not isinstance(value, Column):
        return 0
    if missing_mask is not None:
        value = value.take_rows(~missing_mask)
    if value.kind == "factor":
        return int(np.count_nonzero(value.values < 0))
    numbers = value.values if value.kind == "matrix" else value.to_float64()[None]
    return int(np.count_nonzero(~np.isfinite(numbers).all(axis=0)))
