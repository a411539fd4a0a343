"""A custom solver in a few lines: total least squares, for predictors that are measured with error.

It needs only means and cross-products, so it also streams from files and runs on Dask.
"""

from dataclasses import dataclass

import numpy as np

import formulareg as fr


@dataclass(frozen=True)
class TotalLeastSquares:
    error_ratio: float = fr.setting(1.0, "the error SD of the response over that of each predictor")

    def solve(self, problem: fr.Problem) -> fr.Linear:
        moments = problem.moments()  # the response is the last column
        error_sds = np.append(np.ones(problem.width), self.error_ratio)
        gram = moments.total_cross(centred=problem.intercept) / np.outer(error_sds, error_sds)

        # The closest plane is normal to the direction of least variance, which eigh lists first.
        normal = np.linalg.eigh(gram).eigenvectors[:, 0] / error_sds
        slopes = -normal[:-1] / normal[-1]
        means = moments.means * problem.intercept
        intercept = means[-1] - means[:-1] @ slopes
        return fr.Linear(intercept, slopes, facts={"Error ratio": self.error_ratio})


if __name__ == "__main__":
    # Two instruments measure the same quantity with equal errors, so the true slope is 1.
    rng = np.random.default_rng(0)
    old, new = rng.normal(50, 4, 500) + rng.normal(0, 2, (2, 500))
    data = {"old": old, "new": new}
    fit = fr.fit("new ~ old", data, TotalLeastSquares())
    print(fit.summary())
    print(f"Least squares attenuates the slope to {fr.ols('new ~ old', data).params['old']:.2f}.")
    fit.plot().savefig("own_solver.png")
