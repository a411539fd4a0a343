"""The combinations of factor levels that occur in the training data."""

from functools import partial

import numpy as np

from formulareg.data.columns import Batch
from formulareg.design.encoding.encoder import Encoder
from formulareg.model.fit import Fit
from formulareg.type_aliases import MaskArray

type FactorKeys = tuple[str, ...]


def build_occupancy_masks(fit: Fit, factor_sets: list[FactorKeys]) -> dict[FactorKeys, MaskArray]:
    """Return a boolean mask of the observed level combinations of each set, in one data pass."""
    rows = fit.require_training_data("An estimated marginal mean").design.rows
    encoder = Encoder(fit.model_spec, with_response=False)
    occupancy_masks: dict[FactorKeys, MaskArray] = rows.reduce(
        partial(_build_batch_occupancy_masks, encoder, factor_sets)
    )
    return occupancy_masks


def _build_batch_occupancy_masks(
    encoder: Encoder, factor_sets: list[FactorKeys], batch: Batch
) -> dict[FactorKeys, MaskArray]:
    codes = {
        key: recoding.take(batch_codes)
        for key, (batch_codes, recoding) in encoder.encode_factors(batch).items()
    }
    occupancy_masks = {}
    for factor_keys in factor_sets:
        shape = [len(encoder.model_spec.factors[key].levels) for key in factor_keys]
        occupancy_masks[factor_keys] = np.zeros(shape, bool)
        occupancy_masks[factor_keys][tuple(codes[key] for key in factor_keys)] = True
    return occupancy_masks
