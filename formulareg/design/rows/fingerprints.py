"""Hashes of the data, to detect that its values or row order changed between passes."""

from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np
import pandas as pd
from xxhash import xxh3_64, xxh3_64_intdigest

from formulareg.data.columns import Batch, Column
from formulareg.data.sources.base import PartitionTask
from formulareg.runtime.arrays import Array


def compute_batch_fingerprint(batch: Batch) -> list[int]:
    """Return a hash of the values of each column of `batch`, skipping those of object dtype."""
    arrays = (column.values for column in batch.columns.values())
    return [xxh3_64_intdigest(_as_buffer(array)) for array in arrays if not array.dtype.hasobject]


def run_with_fingerprint(
    task: PartitionTask[object] | None, part_index: int, batches: Iterator[Batch]
) -> tuple[object, dict[int, tuple[int, str]]]:
    """Run `task` on the batches of one partition, and hash them as they are read.

    Return `(result, {part_index: (fingerprint, origin)})`, where `origin` names the partition in
    messages and `result` is None if `task` is None. The fingerprint covers the whole partition,
    even if `task` stops early, and does not depend on how the rows are split into batches.
    """
    # Two streams per column: True for its non-missing values, False for its missing row indices.
    hashers: dict[tuple[str, bool], xxh3_64] = defaultdict(xxh3_64)
    row_count, origin = 0, f"partition {part_index}"

    def iter_hashed_batches() -> Iterator[Batch]:
        nonlocal row_count, origin
        for batch in batches:
            for name, column in batch.columns.items():
                hashers[name, True].update(_as_buffer(_extract_hashable_values(column)))
                missing_indices = (
                    np.zeros(0, int)
                    if column.missing_mask is None
                    else np.flatnonzero(column.missing_mask)
                )
                hashers[name, False].update(_as_buffer(row_count + missing_indices))
            row_count, origin = row_count + len(batch), batch.origin
            yield batch

    result = task(part_index, hashed_batches := iter_hashed_batches()) if task else None
    deque(hashed_batches if task else iter_hashed_batches(), 0)  # exhaust the iterator
    digests = b"".join(hasher.digest() for hasher in hashers.values())
    return result, {part_index: (xxh3_64_intdigest(digests, row_count), origin)}


def _extract_hashable_values(column: Column) -> Array:
    """Return the non-missing values. Factor codes vary by batch, so they become level hashes."""
    values = column.values if column.missing_mask is None else column.values[~column.missing_mask]
    if column.kind == "factor":
        return np.asarray(
            pd.util.hash_array(np.array(column.levels, object), categorize=False).take(values)
        )
    return values.astype(float) if values.dtype == object else values


def _as_buffer(array: Array) -> Array:
    """Return `array` in a form that supports the buffer protocol, which dates do not."""
    array = np.ascontiguousarray(array)
    return array.view(np.int64) if array.dtype.kind == "M" else array
