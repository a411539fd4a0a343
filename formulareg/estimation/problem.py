"""`Problem`, the input of a solver: a regression's data as moments, streamed blocks or rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import InitVar, dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from formulareg.design.blocks import Block
from formulareg.estimation.fixed_effects.projection import AbsorbedEffects, ReduceFunction
from formulareg.estimation.fold_moments import FoldMoments, compute_moments_by_fold
from formulareg.estimation.folds import Folds
from formulareg.estimation.limits import (
    MAX_ELEMENTS,
    check_memory,
    check_moments_memory,
    check_rows_loadable,
    validate_moments,
)
from formulareg.estimation.moments import Moments
from formulareg.type_aliases import FloatArray, FoldsLike, IndexArray, MaskArray

if TYPE_CHECKING:
    from formulareg.data.columns import Batch
    from formulareg.design.design import Design, PassOptions
    from formulareg.design.term_columns import Term
    from formulareg.estimation.mixed.penalized import RandomPrior
    from formulareg.estimation.solution import Solution

# Below these sizes, the overhead of the sparse encoding outweighs its savings.
_MIN_SPARSE_COLUMNS, _MIN_SPARSE_FLOPS = 24, 2e7


@dataclass
class PassCache:
    """The results of a problem's first pass over the data, each None until it is computed."""

    moments: Moments | None = None
    absorbed_effects: AbsorbedEffects | None = None
    accumulator: Any = None


@dataclass(frozen=True, eq=False)
class Problem:
    """The encoded data of a regression, as passed to a solver.

    The intercept is not a column. The response comes after the columns, with any offset
    subtracted. A solver that never calls `rows` can stream from files and run on Dask. A problem
    is immutable: methods such as `restricted` return a new one.

    Attributes
    ----------
    absorbed_term : Term or None
        A factor that blocks store as integer codes instead of dummy columns.
    selected_terms : sequence of Term or None
        The terms of a subproblem. None selects all terms of the model.
    penalty : ndarray of shape (n_columns,) or None
        Least squares adds `sum(penalty * slopes**2)` to its loss.
    block_transform : callable or None
        A function that is applied to each block before any task.
    is_dense : bool
        Whether the sparse encoding is disabled.
    is_resampled : bool
        Whether the rows are a cross-validation fold or a bootstrap draw of the user's data.
    needs_covariance : bool
        False if only the estimates are used, so that a costly covariance may be approximated.
    random_prior : RandomPrior or None
        If set, least squares also fits the model's random effects, with these precisions.
    initial_cache : PassCache or None
        Results that are already known to hold for this problem. A copy does not inherit them.
    """

    design: Design
    solver_name: str
    absorbed_term: Term | None = None
    selected_terms: Sequence[Term] | None = None
    penalty: FloatArray | None = None
    block_transform: Callable[[Block], Block] | None = None
    is_dense: bool = False
    is_resampled: bool = False
    needs_covariance: bool = True
    random_prior: RandomPrior | None = None
    initial_cache: InitVar[PassCache | None] = None
    _cache: PassCache = field(init=False, repr=False)
    # Shared with copies, since folds depend only on `design`.
    _folds_cache: list[tuple[FoldsLike, int, Folds]] = field(default_factory=list, repr=False)

    def __post_init__(self, initial_cache: PassCache | None) -> None:
        object.__setattr__(self, "_cache", initial_cache or PassCache())

    @property
    def accumulator(self) -> Any:
        """The sum of `Block.accumulator` over the pass that computed the moments."""
        return self._cache.accumulator

    @property
    def nobs(self) -> int:
        """The number of observations, counting each row `freq_weights` times."""
        return self.design.nobs

    @property
    def intercept(self) -> bool:
        """Whether the model has an intercept."""
        return self.design.model_spec.intercept

    @cached_property
    def terms(self) -> Sequence[Term]:
        """The terms, each with its `label`, its `kind` and the slice of its `columns`."""
        if self.selected_terms is None:
            return self.design.model_spec.terms
        starts = accumulate((term.column_count for term in self.selected_terms), initial=0)
        pairs = zip(self.selected_terms, starts, strict=False)
        return [
            replace(term, columns=slice(start, start + term.column_count)) for term, start in pairs
        ]

    @cached_property
    def labels(self) -> list[str]:
        """The label of each design column."""
        model_spec = self.design.model_spec
        return (
            model_spec.labels
            if self.selected_terms is None
            else model_spec.list_column_labels(self.selected_terms)
        )

    @cached_property
    def width(self) -> int:
        """The number of design columns, excluding the intercept."""
        return int(self.terms[-1].columns.stop) if self.terms else 0

    @cached_property
    def sparse_mask(self) -> MaskArray:
        """A boolean mask, over the non-absorbed columns, of those with a sparse encoding."""
        terms = [term for term in self.terms if term is not self.absorbed_term]
        is_sparse = np.array(list(map(self.design.model_spec.is_sparse, terms)), bool)
        return np.repeat(is_sparse, [term.column_count for term in terms]) if terms else is_sparse

    @cached_property
    def use_sparse(self) -> bool:
        """Whether the sparse encoding is expected to be faster than dense dummy columns."""
        if self.is_dense or self.width < _MIN_SPARSE_COLUMNS or not self.sparse_mask.any():
            return False
        return self.design.rows.row_count * len(self.sparse_mask) ** 2 > _MIN_SPARSE_FLOPS

    def with_absorbed_factor(self) -> Problem:
        """Return a problem that stores the largest many-level factor as codes, not as dummies.

        Returns `self` if there is no such factor, or if the problem is restricted or penalized.
        """
        term = self.design.model_spec.absorbable_term
        if term is None or self.selected_terms is not None or self.penalty is not None:
            return self
        return replace(self, absorbed_term=term)

    def restricted(self, terms: Sequence[Term]) -> Problem:
        """Return the subproblem with only `terms`, keeping their current coding.

        Moments that are already computed are reused, unless a factor is absorbed.
        """
        cache, moments = None, self._cache.moments
        if moments is not None and self.absorbed_term is None:
            kept_columns = np.append(self.find_columns(terms), self.width)
            absorbed_effects = self._cache.absorbed_effects
            cache = PassCache(
                moments.select_columns(kept_columns),
                absorbed_effects and absorbed_effects.select_columns(kept_columns),
            )
        return replace(self, absorbed_term=None, selected_terms=terms, initial_cache=cache)

    def find_columns(self, terms: Sequence[Term]) -> IndexArray:
        """Return the indices of the design columns of `terms`, as one array."""
        return np.asarray(np.r_[(slice(0, 0), *(term.columns for term in terms))])

    def without(self, dropped: Sequence[Term]) -> Problem:
        """Return the subproblem without the `dropped` terms.

        The remaining terms are recoded to span any margins that the dropped terms provided.
        """
        remaining_terms = [term for term in self.terms if term not in dropped]
        recoded_terms = self.design.model_spec.recode_terms(remaining_terms)
        if [term.subterms for term in recoded_terms] == [term.subterms for term in remaining_terms]:
            return self.restricted(remaining_terms)
        return replace(self, absorbed_term=None, selected_terms=recoded_terms)

    def reduce[T](self, task: Callable[[Block], T], **options: Unpack[PassOptions]) -> T:
        """Run `task` on every block and sum the results in row order.

        Any fixed effects are projected out of the blocks first.

        Parameters
        ----------
        task : callable
            A function of a `Block`. It may run on any thread or Dask worker.
        **options
            `keys` lists the settings whose codes `block.keys` must contain. `positions=True` is
            required for a valid `block.start`.

        Returns
        -------
        object
            The sum of the results. Tuples and dicts are summed entry by entry.
        """
        if (absorbed_effects := self.compute_absorbed_effects()) is not None:
            task = partial(_run_on_demeaned, absorbed_effects, task)
        return self.reduce_unprojected(task, **options)

    def reduce_unprojected[T](
        self, task: Callable[[Block], T], **options: Unpack[PassOptions]
    ) -> T:
        """Run `task` like `reduce`, but without projecting out the fixed effects."""
        block_task = partial(_run_on_block, task, self.block_transform)
        return self.design.reduce(
            block_task, absorbed=self.absorbed_term, selected_terms=self.selected_terms, **options
        )

    def compute_absorbed_effects(self) -> AbsorbedEffects | None:
        """Return the fixed effects, or None if the formula has none.

        The first call estimates and caches them, together with the within moments. Raises
        `DataError` if they would not fit in memory or the values are too extreme to square.
        """
        effect_codes = self.design.model_spec.absorbed_effects
        if self._cache.absorbed_effects is None and effect_codes:
            check_moments_memory(self, 1)
            level_count = sum(map(len, effect_codes))
            check_memory(
                self,
                level_count * self.width <= MAX_ELEMENTS,
                f"{level_count:,} fixed effects for each of",
            )
            self._cache.absorbed_effects, self._cache.moments = self.estimate_fixed_effects(
                self._run_first_pass
            )
            validate_moments(self, self._cache.absorbed_effects.total_moments)
        return self._cache.absorbed_effects

    def estimate_fixed_effects(self, reduce: ReduceFunction) -> tuple[AbsorbedEffects, Moments]:
        """Return the fixed effects and the within moments of the blocks that `reduce` visits."""
        level_counts = list(map(len, self.design.model_spec.absorbed_effects))
        sample = self.sample_block().values
        origin = np.median(sample, axis=1) if sample.size else np.zeros(len(sample))
        return AbsorbedEffects.from_blocks(
            reduce,
            level_counts,
            origin,
            self.design.rows.row_count,
            self.design.model_spec.expanded_terms.varying_slopes,
        )

    def filter_rows(self, predicate: Callable[[Block], MaskArray]) -> Problem:
        """Return the subproblem of the rows where `predicate(block)` is True.

        `nobs` still counts all rows, and no factor is absorbed.
        """
        return replace(self, absorbed_term=None).with_transform(partial(_filter_block, predicate))

    def with_response_only(self) -> Problem:
        """Return a problem with the response and fixed effects, but no columns or transforms."""
        return replace(self, absorbed_term=None, selected_terms=[], block_transform=None)

    def with_transform(
        self, transform: Callable[[Block], Block], is_dense: bool = False
    ) -> Problem:
        """Return a problem that applies `transform` to each block, after any earlier transforms.

        `is_dense=True` disables the sparse encoding, for a transform that needs dummy columns.
        """
        chained_transform = (
            transform
            if self.block_transform is None
            else partial(_chain_transforms, self.block_transform, transform)
        )
        return replace(self, block_transform=chained_transform, is_dense=self.is_dense or is_dense)

    def with_penalty(self, penalty: FloatArray, random_prior: RandomPrior | None = None) -> Problem:
        """Return a copy with the ridge `penalty`, of shape (n_columns,), sharing cached moments."""
        return replace(
            self, penalty=penalty, random_prior=random_prior, initial_cache=copy(self._cache)
        )

    def compute_penalty(self, slopes: FloatArray | float) -> float:
        """Return `sum(penalty * slopes**2)`, ignoring NaN slopes, or 0 if there is no penalty."""
        return 0.0 if self.penalty is None else float(np.nansum(self.penalty * slopes**2))

    def _run_first_pass[T](self, task: Callable[[Block], T], **options: Unpack[PassOptions]) -> T:
        """Run `task` on the unprojected blocks, and store their merged `accumulator`."""
        result, self._cache.accumulator = self.reduce_unprojected(
            partial(_run_with_accumulator, task), **options
        )
        return result

    def reduce_for_solution[T](
        self, solution: Solution, task: Callable[[Block], T], **options: Unpack[PassOptions]
    ) -> T:
        """Run `task` like `reduce`, on blocks encoded as `solution.predict` requires.

        The blocks are neither transformed nor projected.
        """
        encoding_options = solution.get_encoding_options(self.design.model_spec)
        return self.design.reduce(partial(_run_on_block, task, None), **encoding_options, **options)

    def moments(self) -> Moments:
        """Return the weighted means and centered cross-products of the columns and the response.

        Any fixed effects are projected out. The result is cached. Raises `DataError` if it would
        not fit in memory or the values are too extreme to square.
        """
        self.compute_absorbed_effects()
        if self._cache.moments is None:
            check_moments_memory(self, 1)
            coding = self.absorbed_term and self.absorbed_term.coding
            task = partial(Moments.from_block, group_count=len(coding.levels) if coding else 1)
            moments = self._run_first_pass(task, use_sparse=self.use_sparse)
            self._cache.moments = validate_moments(self, moments)
        return self._cache.moments

    def folds(self, folds: FoldsLike, seed: int) -> Folds:
        """Return the `Folds` for a solver's `folds` and `seed` settings.

        Its `tested` lists the folds to hold out, and `trains(fold_index)` is a boolean mask of the
        corresponding training folds.
        """
        for cached_setting, cached_seed, cached_folds in self._folds_cache:
            if cached_setting is folds and cached_seed == seed:
                return cached_folds
        self._folds_cache.append((folds, seed, Folds.from_setting(folds, seed, self.design)))
        return self._folds_cache[-1][-1]

    def sample_block(self, use_sparse: bool = False) -> Block:
        """Return a block of rows sampled evenly from the first batch.

        Fixed effects are not projected out, and non-finite values are replaced by zero.
        `use_sparse` selects the sparse encoding.
        """
        block = self.design.sample_block(
            selected_terms=self.selected_terms, absorbed=self.absorbed_term, use_sparse=use_sparse
        )
        block.values = np.nan_to_num(block.values, posinf=0, neginf=0)
        return block if self.block_transform is None else self.block_transform(block)

    def fold_moments(self, folds: FoldsLike, seed: int) -> list[Moments]:
        """Return the moments of each fold, in one pass, for a solver's `folds` and `seed`.

        Raises `SettingError` if the model has fixed effects (use `split_moments`), and `DataError`
        if a fold is empty or the moments would not fit in memory.
        """
        ordered_moments = compute_moments_by_fold(self, folds, seed)
        if self._cache.moments is None:
            self._cache.moments = validate_moments(
                self, sum(ordered_moments[1:], ordered_moments[0])
            )
        return ordered_moments

    def split_moments(self, folds: FoldsLike, seed: int, part: int) -> FoldMoments:
        """Return the moments of the training and held-out rows when fold `part` is held out.

        `folds` and `seed` are the solver's settings. Any fixed effects are estimated from the
        training rows only, and subtracted from both sets.
        """
        return FoldMoments.from_problem(self, self.folds(folds, seed), part)

    def rows(self, repeated: bool = True) -> Block:
        """Return all rows as one block. A solver that calls this cannot stream.

        With `freq_weights`, a row appears once per observation if `repeated`, and otherwise once
        with its total weight. Raises `DataError` as `check_rows_loadable` does.
        """
        check_rows_loadable(self, repeated)
        keys = [name for name in (*self.design.keys, "time") if self.design.has_key(name)]
        block = Block.from_blocks(
            self.reduce(lambda block: [block], keys=keys, min_block_rows=None)
        )
        return block.expand_counts() if repeated else block


def _chain_transforms(
    first_transform: Callable[[Block], Block],
    second_transform: Callable[[Block], Block],
    block: Block,
) -> Block:
    block = first_transform(block)
    return second_transform(block) if len(block) else block


def _filter_block(predicate: Callable[[Block], MaskArray], block: Block) -> Block:
    mask = predicate(block)
    return block if mask.all() else block.take_rows(np.flatnonzero(mask))


def _run_with_accumulator[T](task: Callable[[Block], T], block: Block) -> tuple[T, object]:
    """Return the result of `task` and the `accumulator` that a transform left in `block`."""
    return task(block), block.accumulator


def _run_on_demeaned[T](
    absorbed_effects: AbsorbedEffects, task: Callable[[Block], T], block: Block
) -> T:
    """Run `task` on `block` with the fixed effects projected out."""
    return task(absorbed_effects.demean_block(block))


def _run_on_block[T](
    task: Callable[[Block], T],
    transform: Callable[[Block], Block] | None,
    block: Block,
    batch: Batch,
) -> T | None:
    """Run `task` on the transformed `block`, or return None if `transform` leaves no row."""
    block = block if transform is None else transform(block)
    return task(block) if len(block) else None
