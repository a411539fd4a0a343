"""The result classes, which are the public interface to a fitted model.

Importing a module registers its classes for their solution types, so all are imported here.
"""

from formulareg.results import (
    by_groups,
    gam,
    glm,
    linear,
    mixed,
    multi_equation,
    nonparametric,
    ols,
    path_methods,
    robust,
    selection,
    two_stage,
)

__all__ = [
    "by_groups",
    "gam",
    "glm",
    "linear",
    "mixed",
    "multi_equation",
    "nonparametric",
    "ols",
    "path_methods",
    "robust",
    "selection",
    "two_stage",
]
