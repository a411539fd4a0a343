"""Factors: their levels, the order of the levels, and contrast coding."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import compress
from typing import Any

import numpy as np
lazy from formulaic.transforms import contrasts

from formulareg.data.columns import Column, Level
from formulareg.design.argument_checks import (
    check_mutually_exclusive,
    describe_value,
    require_column,
    require_integer,
)
from formulareg.errors import DataError, FormulaError
from formulareg.messages import format_list, format_suggestion
from formulareg.runtime.arrays import Array
from formulareg.type_aliases import FloatArray, IndexArray

UNDEFINED_CODE = -1  # the code of a missing or NaN value
UNSEEN_CODE = -2  # the code of a level that the coding does not have
RANDOM_SCHEME = "random"  # penalized level effects, which need no reference level
MAX_CONTRAST_LEVELS = 2000  # for the schemes that need a dense contrast matrix
MAX_CACHED_LEVELS = 128  # bounds the memory that a cached coding or layout keeps alive
_MAX_POLY_LEVELS = 95  # R's limit: beyond it the polynomials are not accurate

# The coding scheme for each contrast name that a formula can use.
CONTRASTS = {
    "Treatment": "treatment",
    "contr.treatment": "treatment",
    "contr.SAS": "last",
    "Sum": "sum",
    "contr.sum": "sum",
    "Helmert": "helmert",
    "contr.helmert": "helmert",
    "Diff": "diff",
    "contr.sdif": "diff",
    "contr.diff": "diff",
    "Poly": "poly",
    "contr.poly": "poly",
}


@dataclass(frozen=True)
class Contrast:
    """A contrast as specified in a formula, before the levels are known.

    Attributes
    ----------
    scheme : str
        A value of `CONTRASTS`, or `RANDOM_SCHEME`. "last" is treatment coding with the last level
        as the reference.
    level : object
        The reference level, or the omitted level of sum coding. An integer that matches no level
        is a 0-based index.
    base : int or None
        The 1-based index of the reference level, as in R.
    level_count : int or None
        The expected number of levels, which is the first argument of R's contrast functions.
    """

    scheme: str = "treatment"
    level: object = None
    base: int | None = None
    level_count: int | None = None

    @classmethod
    def from_name(
        cls, name: object, reference: object = None, base: object = None, *, omit: object = None
    ) -> Contrast:
        """Build the contrast for a call such as `Treatment("a")` or `contr.treatment(3, base=2)`.

        The "contr." prefix of `name` is optional. For R's names, a `reference` that is not a
        string is the number of levels. Raise `FormulaError` for an unknown name or invalid
        arguments.
        """
        name = f"contr.{name}" if f"contr.{name}" in CONTRASTS else name
        if not isinstance(name, str) or name not in CONTRASTS:
            raise FormulaError(
                f"Unknown contrast {name!r}. {format_suggestion(str(name), CONTRASTS)}"
            )
        level_count = None
        if name.startswith("contr.") and not isinstance(reference, str | None):
            level_count = require_integer("The number of levels", reference, 2, 10**6)
            reference = None
        if sum(value is not None for value in (reference, omit, base)) > 1:
            raise FormulaError(
                f"{name} takes one level. Specify only one of reference, omit and base."
            )
        scheme = CONTRASTS[name]
        level = omit if reference is None else reference
        if isinstance(base, str):
            level, base = base, None
        if (level, base) != (None, None) and scheme not in ("treatment", "sum"):
            raise FormulaError(f"{name} takes no arguments.")
        base = None if base is None else require_integer("base", base, 1, 10**6)
        return cls(scheme, level, base, level_count)


@dataclass(eq=False)
class Categorical(Column):
    """A factor column with the coding options of `C()`, `factor()` or `relevel()`.

    Attributes
    ----------
    contrast : Contrast
        The requested contrast.
    declared_levels : tuple or None
        The levels given in `levels=`, in that order.
    ref : Level or None
        The reference level.
    is_ref_index : bool
        Whether `ref` is a 1-based index, which is how R's `relevel` reads a number.
    reserved_levels : tuple
        Fallback levels for rare or missing values, which may not occur in the training data.
    is_sortable : bool
        Whether the factor was made from numbers, booleans or dates, whose sort order is meaningful.
    """

    contrast: Contrast = Contrast()
    declared_levels: tuple[Level, ...] | None = None
    ref: Level | None = None
    is_ref_index: bool = False
    reserved_levels: tuple[Level, ...] = ()
    is_sortable: bool = False

    @property
    def has_order(self) -> bool:
        """Whether the levels have a meaningful order, which polynomial contrasts require."""
        is_text = not self.is_sortable and any(isinstance(level, str) for level in self.levels)
        return self.ordered or self.declared_levels is not None or not is_text


_DEFAULT_OPTIONS = Categorical("factor", np.zeros(0, np.intp))


def build_categorical(
    x: Column,
    contrast: Any = None,
    levels: Any = None,
    *,
    ref: Level | None = None,
    base: object = None,
) -> Categorical:
    """Convert the column `x` to a factor with coding options; implements `C()` and `factor()`.

    If `x` is already a `Categorical`, it keeps the options that this call does not set. Raise
    `FormulaError` for invalid or conflicting options.
    """
    if isinstance(contrast, tuple) and levels is None:  # R's factor(x, levels)
        contrast, levels = None, contrast
    if base is not None:
        check_mutually_exclusive(ref=ref, base=base)
    if isinstance(contrast, Contrast):
        check_mutually_exclusive(contrast=contrast, base=base)
    elif contrast is not None or base is not None:
        contrast = Contrast.from_name(contrast or "Treatment", base=base)
    if levels is not None and (not isinstance(levels, tuple) or len(set(levels)) < len(levels)):
        raise FormulaError(
            'levels must be a list of distinct values, such as ["low", "high"], not '
            f"{describe_value(levels)}."
        )
    factor = require_column(x).factor
    previous_options = factor if isinstance(factor, Categorical) else _DEFAULT_OPTIONS
    return Categorical(
        "factor",
        factor.values,
        factor.levels,
        factor.ordered,
        parse_error=factor.parse_error if factor.has_unmatched_values else None,
        contrast=contrast or previous_options.contrast,
        declared_levels=previous_options.declared_levels if levels is None else levels,
        ref=previous_options.ref if ref is None else ref,
        is_ref_index=previous_options.is_ref_index and ref is None,
        reserved_levels=previous_options.reserved_levels,
        is_sortable=previous_options.is_sortable or x.kind != "factor",
    )


def set_reference_level(x: Column, ref: Level) -> Column:
    """Implement R's `relevel()`: make `ref` the reference level. A number is a 1-based index."""
    is_index = isinstance(ref, int | float) and not isinstance(ref, bool)
    return replace(build_categorical(x, ref=ref), is_ref_index=is_index)


@dataclass(frozen=True)
class ObservedLevels:
    """The levels that occur in some rows of a factor. Instances merge with `+`.

    Attributes
    ----------
    levels : dict
        The observed levels, as the keys.
    order : sequence or None
        The user's order of the levels, which may include unobserved ones. None means sorted order.
    """

    levels: dict[Level, None]
    order: Sequence[Level] | None

    @classmethod
    def from_factor(cls, factor: Column) -> ObservedLevels:
        """Collect the levels that occur in at least one row of `factor`."""
        is_present = np.zeros(len(factor.levels) + 1, bool)  # the last entry is for code -1
        # Index in chunks, because fancy indexing makes an intp copy of narrower codes.
        for start in range(0, len(factor), 2**16):
            is_present[factor.values[start : start + 2**16]] = True
            if np.count_nonzero(is_present[:-1]) == len(factor.levels):
                break
        levels = compress(factor.levels, is_present.tolist())
        return cls(dict.fromkeys(levels), factor.levels if factor.ordered else None)

    def __add__(self, other: ObservedLevels) -> ObservedLevels:
        order = self.order
        if order is None or other.order is None:
            order = None
        elif order != other.order:
            # If each partition sorted its own categories, their union must be sorted too.
            is_sorted = all(
                _sort_levels(level_order) == list(level_order)
                for level_order in (order, other.order)
            )
            order = None if is_sorted else list(dict.fromkeys([*order, *other.order]))
        return ObservedLevels(self.levels | other.levels, order)

    def list_ordered_levels(self) -> list[Level]:
        """Return the observed levels in the user's order, or sorted if there is none."""
        if self.order is None:
            return _sort_levels(list(self.levels))
        return [level for level in self.order if level in self.levels]


def _sort_levels(levels: Sequence[Level]) -> list[Level]:
    """Sort `levels`. Mixed types are converted to str if any is a string, otherwise to float."""
    types = set(map(type, levels))
    if len(types) > 1:
        levels = list(set(map(str if str in types else float, levels)))
    return sorted(levels)


@dataclass(frozen=True, eq=False)
class FactorCoding:
    """The fitted levels of a factor and the contrast scheme that encodes them.

    Where a method takes `is_full_rank`, True selects one indicator column per level, and False
    selects the n_levels - 1 contrast columns.

    Attributes
    ----------
    levels : tuple
        The levels in code order. The reference of treatment coding is first, and the omitted level
        of sum coding is last.
    scheme : str
        "treatment", "sum", "helmert", "diff", "poly" or `RANDOM_SCHEME`.
    averaged_levels : tuple
        Fallback levels that no training row had. They can be encoded as an average over `levels`.
    is_reference_declared : bool
        Whether the formula explicitly chose the reference level of treatment coding.
    """

    levels: tuple[Level, ...]
    scheme: str = "treatment"
    averaged_levels: tuple[Level, ...] = ()
    is_reference_declared: bool = False

    @classmethod
    def from_levels(cls, levels: list[Level], column: Column, strict: bool = True) -> FactorCoding:
        """Build the coding of the observed `levels` with the options of `column`.

        May reorder `levels` in place. Raise `DataError` if the options do not match the levels, or
        if there are too many levels for the contrast. Pass `strict=False` for a subset of the
        training rows, which may lack the level that an option names.
        """
        if not isinstance(column, Categorical):
            return _get_coding(tuple(levels))
        if column.declared_levels is not None:
            declared_coding = cls(
                tuple(dict.fromkeys([*column.declared_levels, *column.reserved_levels]))
            )
            declared_codes = {level: declared_coding.find_code(level) for level in levels}
            undeclared_levels = [
                repr(level) for level in levels if declared_codes[level] == UNSEEN_CODE
            ]
            if undeclared_levels:
                raise DataError(
                    f"The data has {format_list(undeclared_levels)}, which levels= does not list."
                )
            levels.sort(key=declared_codes.__getitem__)
        contrast = column.contrast
        try:
            _move_reference(levels, column)
        except DataError:
            if strict:
                raise
        scheme = "treatment" if contrast.scheme == "last" else contrast.scheme
        max_levels = _MAX_POLY_LEVELS if scheme == "poly" else MAX_CONTRAST_LEVELS
        if scheme not in ("treatment", RANDOM_SCHEME) and len(levels) > max_levels:
            raise DataError(
                f"This contrast allows at most {max_levels:,} levels, but the factor has "
                f"{len(levels):,}."
            )
        if scheme == "poly" and strict and not column.has_order:
            raise DataError(
                "Polynomial contrasts require ordered levels. List them from lowest to highest, "
                f"as in C(x, Poly, levels=[{', '.join(map(repr, levels[:3]))}, ...])."
            )
        reference_options = column.ref, contrast.level, contrast.base
        is_declared = scheme == "treatment" and (
            reference_options != (None,) * 3 or contrast.scheme == "last"
        )
        return _get_coding(
            tuple(levels),
            scheme,
            tuple(level for level in column.reserved_levels if level not in levels),
            is_declared,
        )

    @cached_property
    def _codes_by_level(self) -> dict[Level, int]:
        return {level: code for code, level in enumerate(self.levels)}

    @cached_property
    def _codes_by_text(self) -> dict[str, int]:
        """The code for each normalized level text, except texts that several levels share."""
        level_texts = list(map(normalize_level, self.levels))
        text_counts = Counter(level_texts)
        return {text: code for code, text in enumerate(level_texts) if text_counts[text] == 1}

    def find_code(self, level: Level) -> int:
        """Return the code of `level`, or `UNSEEN_CODE` if there is no such level.

        Without an exact match, levels are compared as normalized text, so the number 2 matches
        "2" or "02" and vice versa.
        """
        code = self._codes_by_level.get(level)
        return (
            self._codes_by_text.get(normalize_level(level), UNSEEN_CODE) if code is None else code
        )

    def build_code_map(self, factor: Column, use_average: bool = False) -> IndexArray:
        """Return a lookup table from the codes of `factor` to the codes of this coding.

        It has shape (len(factor.levels) + 1,); the last entry maps code -1 to `UNDEFINED_CODE`.
        Unknown levels map to `UNSEEN_CODE`. With `use_average`, those in `averaged_levels` map to
        `average_code`.
        """
        codes = list(map(self._codes_by_level.get, factor.levels))
        if None in codes:
            averaged_levels = self.averaged_levels if use_average else ()
            codes = [
                self.average_code if level in averaged_levels else self.find_code(level)
                for level in factor.levels
            ]
        return np.array([*codes, UNDEFINED_CODE], dtype=np.intp)

    @cached_property
    def similar_levels(self) -> tuple[str, str] | None:
        """The first two levels that differ only in case, Unicode form or trailing periods.

        None if there is no such pair among the first 1000 levels.
        """
        levels_by_normalized: dict[str, str] = {}
        for level in (level for level in self.levels[:1000] if isinstance(level, str)):
            normalized = unicodedata.normalize("NFKC", level).casefold().rstrip(".")
            if (first_level := levels_by_normalized.setdefault(normalized, level)) != level:
                return first_level, level
        return None

    def format_suffixes(self, is_full_rank: bool) -> list[str]:
        """Return the label suffix of each encoded column, such as "[a]", "[T.b]" or ".Linear"."""
        if is_full_rank:
            return [f"[{level}]" for level in self.levels]
        if self.scheme == "poly":
            degree_suffixes = [
                ".Linear",
                ".Quadratic",
                ".Cubic",
                *(f"^{k}" for k in range(4, len(self.levels))),
            ]
            return degree_suffixes[: len(self.levels) - 1]
        labeled_levels = self.levels[:-1] if self.scheme in ("sum", "diff") else self.levels[1:]
        return [f"[{self.scheme[0].upper()}.{level}]" for level in labeled_levels]

    @property
    def average_code(self) -> int:
        """The code, n_levels, of a row that represents a weighted average over the levels."""
        return len(self.levels)

    def encode_columns(
        self, codes: IndexArray, is_full_rank: bool, level_proportions: FloatArray | None = None
    ) -> Array:
        """Return the design columns for `codes`, of shape (n_columns, n_rows).

        Indicator columns may have boolean dtype. Given `level_proportions`, of shape (n_levels,),
        rows with `average_code` get the column means.
        """
        if is_full_rank or self.scheme == "treatment":
            columns = codes == np.arange(1 - is_full_rank, len(self.levels))[:, None]
        else:
            columns = self._contrast_matrix.take(codes, axis=1, mode="clip")
        if level_proportions is None:
            return np.asarray(columns)
        return np.where(
            codes == self.average_code,
            self.compute_column_means(level_proportions, is_full_rank)[:, None],
            columns,
        )

    def compute_column_means(self, level_proportions: FloatArray, is_full_rank: bool) -> FloatArray:
        """Return the mean of each column under `level_proportions`, of shape (n_columns,)."""
        if is_full_rank or self.scheme == "treatment":
            return level_proportions[1 - is_full_rank :]
        return np.asarray(self._contrast_matrix @ level_proportions)

    @cached_property
    def _contrast_matrix(self) -> FloatArray:
        """The transposed contrast matrix, of shape (n_levels - 1, n_levels)."""
        level_count = len(self.levels)
        if self.scheme != "poly":
            contrast = getattr(contrasts, f"{self.scheme.title()}Contrasts")()
            matrix = contrast.get_coding_matrix(list(range(level_count)))
            return np.ascontiguousarray(np.transpose(matrix), dtype=float)
        # formulaic's polynomial contrasts lose orthogonality from about 30 levels, so
        # orthonormalize a Legendre basis, which is better conditioned than monomials.
        vandermonde = np.polynomial.legendre.legvander(
            np.linspace(-1, 1, level_count), level_count - 1
        )
        basis, r_factor = np.linalg.qr(vandermonde)
        return np.ascontiguousarray((basis * np.sign(r_factor.diagonal())).T[1:])


def _get_coding(
    levels: tuple[Level, ...],
    scheme: str = "treatment",
    averaged_levels: tuple[Level, ...] = (),
    is_reference_declared: bool = False,
) -> FactorCoding:
    """Return the coding with these fields. Fits share one of up to `MAX_CACHED_LEVELS` levels."""
    fields = levels, scheme, averaged_levels, is_reference_declared
    if len(levels) > MAX_CACHED_LEVELS:
        return FactorCoding(*fields)
    return _get_cached_coding(repr(fields), fields)


@lru_cache(256)
def _get_cached_coding(
    text: str, fields: tuple[tuple[Level, ...], str, tuple[Level, ...], bool]
) -> FactorCoding:
    """`text` completes the key: the levels 1, 1.0 and True are equal, but their labels differ."""
    return FactorCoding(*fields)


def _move_reference(levels: list[Level], column: Categorical) -> None:
    """Move the reference level of `column` to the front of `levels`, in place.

    The level that sum coding omits moves to the end. Raise `DataError` if an option names a level,
    an index or a level count that does not match `levels`.
    """
    contrast = column.contrast
    if column.is_ref_index:
        if not isinstance(column.ref, int) or not 1 <= column.ref <= len(levels):
            raise DataError(
                f"As in R, a numeric ref is an index from 1 to {len(levels)}, not {column.ref}. To "
                f'name a level, write ref="{column.ref}".'
            )
        levels.insert(0, levels.pop(column.ref - 1))
    elif column.ref is not None:
        levels.insert(0, levels.pop(_find_level_index(column.ref, levels, allow_index=False)))
    if contrast.base is not None and contrast.base > len(levels):
        raise DataError(
            f"base must be an index from 1 to {len(levels)}, the number of levels, not "
            f"{contrast.base}."
        )
    if contrast.scheme == "last" or contrast.base is not None:
        levels.insert(0, levels.pop((contrast.base or 0) - 1))
    elif contrast.level is not None:
        reference_level = levels.pop(_find_level_index(contrast.level, levels, allow_index=True))
        levels.insert(len(levels) if contrast.scheme == "sum" else 0, reference_level)
    if contrast.level_count not in (None, len(levels)):
        raise DataError(
            f"The contrast is for {contrast.level_count} levels, but the factor has {len(levels)}."
        )


def normalize_level(level: Level) -> str:
    """Return a text key that matches a level across types: 2, 2.0 and "02" all give "2"."""
    if isinstance(level, float) and level.is_integer():
        return str(int(level))
    if isinstance(level, float) and abs(level) < 1e38 and float(np.float32(level)) == level:
        return str(np.float32(level))  # a widened float32 0.1 must match the float64 0.1
    return (level.lstrip("0") or "0") if isinstance(level, str) and level.isdigit() else str(level)


def _find_level_index(level: object, levels: list[Level], allow_index: bool) -> int:
    """Return the index of `level` in `levels`, or raise `DataError`.

    With `allow_index`, an integer that matches no level is itself a 0-based or negative index.
    """
    index = (
        FactorCoding(tuple(levels)).find_code(level) if isinstance(level, Level) else UNSEEN_CODE
    )
    if index != UNSEEN_CODE:
        return index
    if allow_index and isinstance(level, int) and -len(levels) <= level < len(levels):
        return level
    raise DataError(
        f"There is no level {level!r}. {format_suggestion(str(level), map(str, levels))}"
    )
