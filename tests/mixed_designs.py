"""Random designs for mixed models: unbalanced, badly scaled, singular, and with few groups."""

import numpy as np
import pandas as pd
from scipy import special

RANDOM_PARTS = [
    "(1 | a)",
    "(x | a)",
    "(x || a)",
    "(0 + x | a)",
    "(x + z | a)",
    "(f | a)",
    "(1 | a) + (1 | b)",
    "(x | a) + (1 | b)",
    "(x | a) + (z | b)",
    "(1 | a/c)",
    "(x | a/c)",
    "(1 | a) + (1 | b) + (1 | a:c)",
]
FAMILIES = [
    ("binomial", "logit"),
    ("poisson", "log"),
    ("negative_binomial", "log"),
    ("gamma", "log"),
    ("binomial", "logit"),
    ("binomial", "probit"),
    ("binomial", "cloglog"),
]
FIXED_PARTS = ["1", "x", "x + z + u", "x * f", "0 + f + x"]


def draw_design(seed, max_group_count=60, has_small_groups=False):
    """Return a right-hand side, data without a response, and a linear predictor for them."""
    rng = np.random.default_rng(seed)
    group_count = min(rng.choice([3, 4, 6, 10, 25, 60]), max_group_count)
    if has_small_groups:
        sizes = 1 + rng.poisson(rng.choice([1, 3, 9, 30]) * rng.gamma(1, 1, group_count))
        sizes[0] += rng.choice([8, 30])
    else:
        sizes = 1 + rng.poisson(rng.choice([9, 14, 30]) * rng.gamma(2, 0.5, group_count))
        sizes[:3] += 12
    a = np.repeat(np.arange(group_count), sizes)
    row_count = len(a)
    b, c = rng.integers(rng.choice([3, 5, 12]), size=row_count), rng.integers(2, size=row_count)
    x, z = rng.normal(size=(2, row_count))
    x += rng.choice([0, 1]) * rng.normal(size=group_count)[a]
    f, u = rng.integers(3, size=row_count), rng.normal(size=group_count)[a]
    predictor = 0.3 * x - 0.2 * z + 0.3 * u
    for codes, variables in ((a, [1, x, z, f == 1]), (b, [1, z]), (2 * a + c, [1, x])):
        deviations = rng.choice([0, 0.1, 0.5, 1, 3], len(variables))
        effects = rng.normal(size=(len(variables), codes.max() + 1))
        effects[1] += rng.choice([0, 1, 100]) * effects[0]
        effects *= (deviations / effects.std(axis=1))[:, None]
        predictor += sum(
            effect[codes] * variable for effect, variable in zip(effects, variables, strict=True)
        )
    columns = {"x": x, "z": z, "u": u}
    if rng.random() < 0.4:
        columns = {
            name: (values + rng.choice([0, 5, 50])) * 10.0 ** rng.integers(-4, 5)
            for name, values in columns.items()
        }
    data = pd.DataFrame(columns).assign(
        a=[f"a{code}" for code in a],
        b=b,
        c=c,
        f=np.array(list("pqr"))[f],
        o=rng.uniform(size=row_count),
    )
    data["w"] = rng.uniform(0.3, 3, row_count) if rng.random() < 0.3 else 1.0
    offset = " + offset(o)" * (rng.random() < 0.15)
    return f"{rng.choice(FIXED_PARTS)}{offset} + {rng.choice(RANDOM_PARTS)}", data, predictor


def draw_linear_model(seed, max_group_count=60, has_small_groups=False):
    """Return a formula, its data with the weights `w`, and whether to use REML."""
    rhs, data, predictor = draw_design(seed, max_group_count, has_small_groups)
    rng = np.random.default_rng([1, seed])
    errors = rng.normal(size=len(data)) / np.sqrt(data.w) * rng.choice([1, 1, 1, 5, 0.02])
    data["y"] = (predictor + errors + rng.choice([0, 1000])) * 10.0 ** rng.choice([0, 0, -3, 4])
    return f"y ~ {rhs}", data, bool(rng.random() < 0.7)


def draw_generalized_model(seed, max_group_count=60):
    """Return a formula, its data, and the family and link, with rare events or large counts."""
    rhs, data, predictor = draw_design(seed, max_group_count)
    rng = np.random.default_rng([2, seed])
    family, link = FAMILIES[seed % len(FAMILIES)]
    eta = predictor / max(predictor.std() / rng.choice([0.5, 1.5]), 1)
    if family == "binomial":
        trials = rng.choice([1, 1, 5, 200])
        data["y"] = rng.binomial(trials, special.expit(eta + rng.choice([0, -3])))
        return f"cbind(y, {trials} - y) ~ {rhs}", data, family, link
    means = np.exp(eta + rng.choice([-2, 1, 8]))
    if family == "gamma":
        data["y"] = means * rng.gamma(shape := rng.choice([0.7, 3, 50]), 1 / shape, len(data))
    else:
        theta = rng.choice([0.7, 5, 1e9]) if family == "negative_binomial" else 1e9
        data["y"] = rng.poisson(means * rng.gamma(theta, 1 / theta, len(data)))
    return f"y ~ {rhs}", data, family, link
