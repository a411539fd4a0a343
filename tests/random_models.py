"""Random formulas on ill-conditioned data, with an SVD oracle for their rank and fitted values.

The oracle builds a well-conditioned basis from the terms alone, with an indicator for every level
of every factor, so it shares neither contrast coding nor factorization with the package.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.interpolate import BSpline

FACTORS = ["a", "b", "c", "region", "factor(year)", "many"]
NUMERIC_VARIABLES = ["x", "z", "size", "bs(z, df=4)", "ns(x, df=3)", "poly(x, 2)", "bs(x, df=5)"]
# Columns with a large mean, and the highest raw power of each that float64 resolves well.
MAX_DEGREES = {"year": 3, "built": 3, "stamp": 2}


@dataclass
class RandomModel:
    """A linear model and its data.

    Attributes
    ----------
    terms : list of tuple of str
        The variables that each term multiplies.
    weights : str or None
        Name of the weights column.
    """

    data: pd.DataFrame
    terms: list[tuple[str, ...]]
    intercept: bool
    weights: str | None

    @property
    def formula(self):
        return "y ~ " + " + ".join([str(int(self.intercept)), *map(":".join, self.terms)])

    def build_basis(self, terms=None):
        """Return columns that span the intercept, if any, and `terms` (default: all terms).

        The shape is (n_rows, n_columns), and the columns may be linearly dependent.
        """
        blocks = [np.ones((len(self.data), int(self.intercept)))]
        for term in self.terms if terms is None else terms:
            product = np.ones((len(self.data), 1))
            for variable in term:
                columns = _build_variable_columns(variable, self.data)
                product = (product[:, :, None] * columns[:, None]).reshape(len(product), -1)
            blocks.append(product)
        return np.hstack(blocks)

    def compute_projection(self, terms=None):
        """Return the rank and the fitted values, of shape (n_rows,), of `y` on `terms` by SVD.

        Return None if the rank is ambiguous: a singular value lies between 1e-13 and 1e-6.
        """
        sqrt_weights = np.sqrt(self.data[self.weights].to_numpy()) if self.weights else 1.0
        left_vectors, singular_values, _ = np.linalg.svd(
            (self.build_basis(terms).T * sqrt_weights).T, full_matrices=False
        )
        if ((singular_values > 1e-13) & (singular_values < 1e-6)).any():
            return None
        left_vectors = left_vectors[:, singular_values > 1e-6]
        coordinates = left_vectors.T @ (self.data.y.to_numpy() * sqrt_weights)
        return left_vectors.shape[1], left_vectors @ coordinates / sqrt_weights


def make_random_model(seed):
    """Return a `RandomModel` with crossed, nested, interaction and raw polynomial terms."""
    rng = np.random.default_rng(seed)
    data = _make_random_data(rng)
    intercept, terms = rng.uniform() < 0.85, []
    for _ in range(rng.integers(1, 5)):
        factors = rng.choice(FACTORS[: 5 + ("many" in data)], rng.integers(0, 3), False)
        numeric_variables = rng.choice(
            NUMERIC_VARIABLES, rng.integers(0 if len(factors) else 1, 3), False
        )
        variables = list(map(str, rng.permutation([*factors, *numeric_variables])))[:3]
        if "many" in variables:
            terms.append(("many",))
        elif (term_structure := rng.choice(["*", "/", ":", "powers"])) == "*":
            terms += [combination for k in (1, 2, 3) for combination in combinations(variables, k)]
        elif term_structure == "/":
            terms += [tuple(variables[: k + 1]) for k in range(len(variables))]
        elif term_structure == ":":
            terms.append(tuple(variables))
        else:  # include all lower powers, so that centering preserves the column space
            name = str(rng.choice(list(MAX_DEGREES)))
            degree = rng.integers(1, MAX_DEGREES[name] + 1)
            powers = [name, *(f"I({name}^{k})" for k in range(2, degree + 1))]
            terms += [(power,) for power in powers] + [(str(factors[0]),) for _ in factors[:1]]
            terms += [] if len(factors) or intercept else [("a",)]
            if len(factors) and degree < 3 and name != "stamp" and rng.uniform() < 0.4:
                terms += [(str(factors[0]), power) for power in powers if factors[0] != "many"]
    unique_terms = list({frozenset(term): term for term in terms}.values())
    return RandomModel(data, unique_terms, intercept, "w" if rng.uniform() < 0.3 else None)


def _make_random_data(rng):
    row_count = int(rng.choice([12, 20, 40, 60, 60, 150, 300]))

    def draw_factor(level_names):
        """Draw a factor in which every level occurs. Rare levels leave interaction cells empty."""
        samples = rng.choice(list(level_names), row_count, p=rng.dirichlet([2] * len(level_names)))
        return rng.permutation(np.r_[list(level_names), samples][:row_count])

    data = pd.DataFrame(
        {"a": draw_factor("pqr"), "b": draw_factor("uv"), "c": draw_factor("ijklm")}
    )
    data["region"] = np.where(data.c < "k", "north", np.where(data.c < "m", "south", "west"))
    data["size"] = data.c.map(dict(zip("ijklm", rng.normal(size=5), strict=True)))
    if row_count >= 60:
        data["many"] = [f"m{code}" for code in rng.permutation(row_count) % 35]
        if row_count > 60 and rng.uniform() < 0.5:
            data["many"] += data.c
    return data.assign(
        x=rng.uniform(-1, 1, row_count),
        z=rng.normal(size=row_count),
        year=2015 + rng.permutation(row_count) % rng.integers(3, 8),
        built=rng.integers(1950, 2010, row_count),
        stamp=1.7e9 + rng.uniform(0, 3e7, row_count).round(),
        w=rng.uniform(0.2, 5, row_count),
        y=rng.normal(size=row_count) + 3,
    )


def _build_variable_columns(variable, data):
    """Return well-conditioned columns for one formula variable, of shape (n_rows, n_columns)."""
    name, _, power = variable.removeprefix("I(").removesuffix(")").partition("^")
    if name in MAX_DEGREES:
        return ((data[[name]] - data[name].mean()) / data[name].std()).to_numpy() ** int(power or 1)
    if variable in FACTORS:
        return pd.get_dummies(data["year" if "(" in variable else variable]).to_numpy(float)
    if variable in data:
        return data[[variable]].to_numpy()
    x = data[variable.partition("(")[2][0]].to_numpy()
    if variable.startswith("poly"):
        return np.c_[x - x.mean(), x**2 - np.mean(x**2)]
    interior_knot_count = int(variable[-2]) - (3 if variable.startswith("bs") else 1)
    knots = np.quantile(x, np.r_[0, 0, 0, np.linspace(0, 1, interior_knot_count + 2), 1, 1, 1])
    spline = BSpline(knots, np.eye(len(knots) - 4)[:, 1:], 3)
    if variable.startswith("bs"):
        return spline(x)
    # A natural spline has a zero second derivative at both boundary knots.
    return spline(x) @ np.linalg.svd(spline(knots[[0, -1]], 2)).Vh[2:].T
