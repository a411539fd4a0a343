"""Conversion of pandas and Arrow columns, compared with pandas and NumPy."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from formulareg.data.conversion import from_arrow, from_pandas


@pytest.mark.parametrize("row_count", [0, 1, 600])
@pytest.mark.parametrize("arrow_type", [pa.string(), pa.large_string(), pa.string_view()])
@pytest.mark.parametrize("values", [["b", "", "a", "\xe9"], ["b", None, "a"]])
@pytest.mark.parametrize("chunk_count", [1, 2])
def test_strings_of_any_length_get_the_codes_of_pandas(row_count, arrow_type, values, chunk_count):
    strings = np.random.default_rng(0).choice(np.array(values, object), row_count)
    chunks = [pa.array(list(chunk), arrow_type) for chunk in np.array_split(strings, chunk_count)]
    column = from_arrow(pa.chunked_array(chunks), "g")
    expected_codes, expected_levels = pd.factorize(strings)
    assert (list(column.values), column.levels) == (list(expected_codes), list(expected_levels))


@pytest.mark.parametrize("dtype", ["f8", "f4", "i4", "M8[s]"])
def test_swapped_byte_order_becomes_native(dtype):
    expected = np.arange(3).astype(dtype)
    column = from_pandas(pd.Series(expected.astype(expected.dtype.newbyteorder())))
    np.testing.assert_array_equal(column.values, expected, strict=True)
