"""Random numbers for simulating from a mixed model of any family.

They depend only on the seed and on the order of the observations, so frames, files and rows that
are repeated by `freq_weights` give the same responses.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from formulareg.design.blocks import Block
from formulareg.design.design import Design
from formulareg.estimation.mixed.solution import MixedSolution
from formulareg.type_aliases import FloatArray, IndexArray

_MAX_CHUNK_ELEMENTS = 2**21  # observations times draws


def list_levels_by_first_row(design: Design) -> list[IndexArray]:
    """Return the codes of each grouping factor's levels, in the order of their first rows."""
    code_lists = design.reduce_without_columns(_list_distinct_codes)
    return [pd.unique(np.concatenate(codes)) for codes in code_lists]


def _list_distinct_codes(block: Block) -> tuple[list[IndexArray], ...]:
    return tuple([pd.unique(codes)] for codes, _ in block.random_columns)


@dataclass(frozen=True, eq=False)
class DrawBatch:
    """The random numbers of several simulated responses.

    Attributes
    ----------
    seed : tuple of int
        The seed of the batch.
    effects : list of ndarray of shape (n_draws, n_effects, n_levels)
        New random effects of each factor, in the units of the data.
    """

    seed: tuple[int, ...]
    effects: list[FloatArray]

    @classmethod
    def from_solution(
        cls,
        solution: MixedSolution,
        level_orders: Sequence[IndexArray],
        draw_count: int,
        seed: tuple[int, ...],
    ) -> DrawBatch:
        """Draw effects with the covariances of `solution`, for the levels in `level_orders`."""
        effects = []
        for index, (transform, loading, modes, levels) in enumerate(
            zip(
                solution.basis.random_transforms,
                solution.loadings,
                solution.modes,
                level_orders,
                strict=True,
            )
        ):
            # The symmetric root does not depend on the arbitrary rotation and signs of the loadings.
            vectors, deviations, _ = np.linalg.svd(loading)
            root = transform @ (vectors * deviations) @ vectors.T * np.sign(transform.diagonal())
            rng = np.random.default_rng([*seed, index + 1])
            normals = np.zeros((draw_count, *modes.shape))
            normals[..., levels] = rng.standard_normal((draw_count, len(modes), len(levels)))
            effects.append(solution.error_variance**0.5 * root @ normals)
        return cls(seed, effects)

    def __len__(self) -> int:
        return len(self.effects[0])

    def iter_chunks(self, block: Block) -> Iterator[tuple[Block, FloatArray, FloatArray]]:
        """Yield chunks of `block` with one row per observation, and two arrays (n_draws, n_rows).

        The first is the random part Z b of the linear predictor. The second is uniform on (0, 1),
        for the quantile function of the response. `block.start` must be valid.
        """
        # Each uniform number takes one step of the generator, so it can skip to any observation.
        rng = np.random.Generator(np.random.PCG64([*self.seed, 0]).advance(block.start * len(self)))
        row_ends = np.arange(len(block)) + 1 if block.counts is None else block.counts.cumsum()
        observations = replace(block, weights=block.observation_weights, counts=None)
        chunk_size = _MAX_CHUNK_ELEMENTS // len(self)
        for start in range(0, row_ends[-1], chunk_size):
            indices = np.arange(start, min(start + chunk_size, row_ends[-1]))
            chunk = observations.take_rows(np.searchsorted(row_ends, indices, side="right"))
            random_parts = np.zeros((len(self), len(chunk)))
            for columns, effects in zip(chunk.random_columns, self.effects, strict=True):
                random_parts += columns.matvec(effects)
            yield chunk, random_parts, rng.random((len(chunk), len(self))).T.clip(2.0**-54)
