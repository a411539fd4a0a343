"""Type aliases for arrays and for the arguments that many public functions share."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from formulaic import Formula

type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.integer]
type MaskArray = NDArray[np.bool_]

type FormulaLike = str | Formula
# A frame of any supported library, arrays by name, a path, or the name of a data set. Those
# libraries are optional and share no base class, so `as_source` checks the type at run time.
type DataLike = object
type FilePath = str | PathLike[str]
type ColumnNames = str | Sequence[str]
# A column name, an expression, or a value for each row.
type RowValues = str | ArrayLike
# A number of folds, "loo", a column name, or a label for each row.
type FoldsLike = int | str | ArrayLike
# The constants and functions that a formula may name.
type Environment = Mapping[str, object]
