"""A shared property test: predictions do not depend on level names, contrasts or row order."""

import warnings

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close

import formulareg as fr


def make_edge_case_data(seed):
    """Return random data that often has ties, few rows, or levels of `g` confounded with `x`."""
    rng = np.random.default_rng(seed)
    row_count = rng.choice([12, 30, 80, 300, 1500])
    g, h, fold = (
        rng.permutation(row_count) % level_count for level_count in (rng.integers(2, 7), 3, 3)
    )
    x, z = rng.uniform(0, 10, row_count), rng.normal(size=row_count)
    if rng.random() < 0.3:
        x = x / 3 + 3 * g
    y = np.sin(x) + np.cos(g) * z + h + rng.normal(size=row_count)
    data = pd.DataFrame({"y": y, "x": x, "z": z, "g": g, "h": h, "fold": fold})
    data["w"] = rng.integers(1, rng.choice([2, 4]), row_count)
    return data.round({name: 0 for name in "xy" if rng.random() < 0.4})


def assert_invariant_to_coding(seed, contrast, solver, rhs_template, **options):
    """Assert that predictions are unchanged by relabeling levels, `contrast` and shuffling rows.

    `rhs_template` is the right-hand side of the formula, with `{g}` and `{h}` for the factors. The
    oracle is the same solver with treatment contrasts on the original data.
    """
    data, rng = make_edge_case_data(seed), np.random.default_rng(seed)
    new_data = data[:40]
    # A linear fit may have aliased columns, so it is compared on training rows only.
    if solver in ("lwlr", "lattice"):
        new_x = rng.uniform(data.x.min(), data.x.max(), len(new_data))
        new_data = pd.concat([new_data, new_data.assign(x=new_x)])
    level_permutations = {"g": rng.permutation(7), "h": rng.permutation(3)}

    def rename_levels(table):
        return table.assign(
            **{name: permutation[table[name]] for name, permutation in level_permutations.items()}
        )

    def fit_and_predict(contrast, data, new_data):
        formula = "y ~ " + rhs_template.format(g=f"C(g, {contrast})", h=f"C(h, {contrast})")
        with warnings.catch_warnings(action="ignore", category=fr.FormulaRegWarning):
            return fr.fit(formula, data, solver, weights="w", **options).predict(new_data)

    shuffled_data = rename_levels(data).sample(frac=1, random_state=seed)
    assert_close(
        fit_and_predict(contrast, shuffled_data, rename_levels(new_data)),
        fit_and_predict("treatment", data, new_data),
        1e-6,
        1e-6,
    )


given_seed_and_contrast = given(
    st.integers(0, 9999), st.sampled_from(["treatment", "sum", "helmert", "poly"])
)
