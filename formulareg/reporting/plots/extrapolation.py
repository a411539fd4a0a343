"""Masking of the regions of a fitted surface that are far from the data."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from formulareg.reporting.render.charts import Surface
from formulareg.type_aliases import FloatArray

_MIN_RADIUS = 0.1  # as a fraction of each axis; mgcv's default for too.far


def mask_distant_regions(
    surface: Surface, x: FloatArray, y: FloatArray
) -> tuple[Surface, list[str]]:
    """Return `surface` with NaN far from every data point (`x`, `y`), and a note if that applies.

    The grid must be regular. The radius is larger for few points, and along an axis with few
    distinct values, so that the interior of a small sample or a factorial design is not masked.
    """
    grids = surface.y, surface.x
    is_present = np.isfinite(x + y)
    if not is_present.any():
        return surface, []
    indices = [
        np.interp(values[is_present], grid, np.arange(len(grid))).round().astype(int)
        for values, grid in zip((y, x), grids, strict=True)
    ]
    is_empty = np.ones(surface.heights.shape, bool)
    is_empty[*indices] = False
    min_radius = max(_MIN_RADIUS, np.count_nonzero(is_present) ** -0.5)
    step_sizes = []
    for axis_indices, grid in zip(indices, grids, strict=True):
        spacings = np.diff(np.unique(axis_indices))
        typical_spacing = np.median(spacings) if len(spacings) else len(grid)
        step_sizes.append(1 / max(min_radius * (len(grid) - 1), 0.75 * float(typical_spacing)))
    is_distant = ndimage.distance_transform_edt(is_empty, step_sizes) > 1
    notes = ["Regions without data are blank."] if is_distant.any() else []
    return replace(surface, heights=np.where(is_distant, np.nan, surface.heights)), notes
