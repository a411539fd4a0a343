"""Variance inflation factors (VIFs), as a table, as notes and as a check."""

from functools import partial

import numpy as np
import pandas as pd

from formulareg.design.term_columns import Term
from formulareg.estimation.least_squares.vif import HIGH_VIF_THRESHOLD, VarianceInflation
from formulareg.inference.diagnostics.checks import Check
from formulareg.messages import format_list
from formulareg.model.fit import Fit


def build_vif_table(fit: Fit) -> pd.DataFrame:
    """Return each term's generalized VIF, its degrees of freedom, and GVIF ** (1 / (2 * df)).

    See Fox and Monette (1992).
    """
    parts = [part.statistics.variance_inflation.log_gvifs_and_dfs for part in fit.part_fits]
    log_vifs, dfs = map(np.concatenate, zip(*parts, strict=True))
    with np.errstate(over="ignore"):
        columns = {
            "vif": np.exp(log_vifs),
            "df": dfs,
            "adjusted": np.exp(log_vifs / np.maximum(2 * dfs, 1)),
        }
    return pd.DataFrame(columns, [term.label for term in fit.model_spec.terms])


def build_collinearity_notes(variance_inflation: VarianceInflation) -> list[str]:
    """Return up to five notes that name groups of collinear terms.

    If there are high VIFs but no such groups, returns one note that attributes them to the
    structure of the model.
    """
    notes = []
    reported_terms: set[Term] = set()
    for term, vif, collinear_terms in variance_inflation.find_collinear_terms():
        if not {term, *collinear_terms} <= reported_terms:
            collinear_labels = format_list(
                collinear_term.label for collinear_term in collinear_terms
            )
            notes.append(
                f"{term.label} is collinear with {collinear_labels} (numeric VIF {vif:.4g})."
            )
            reported_terms |= {term, *collinear_terms}
    if (
        notes
        or not (
            np.nan_to_num(variance_inflation.compute_per_column_vifs()) > HIGH_VIF_THRESHOLD
        ).any()
    ):
        return notes[:5]
    cause = "terms that share a variable, such as an interaction and its parts"
    if variance_inflation.model_spec.factors:
        cause = f"factors whose levels explain much of a term, or from {cause}"
    return [f"The high VIFs come from {cause}. That is no reason to drop a term."]


def check_multicollinearity(variance_inflation: VarianceInflation) -> Check:
    """Check whether the largest numeric VIF exceeds `HIGH_VIF_THRESHOLD`.

    Unlike the VIF of `build_vif_table`, it counts only the other numeric variables, within the
    levels of the factors.
    """
    most_collinear = max(
        variance_inflation.numeric_collinearities,
        key=lambda collinearity: round(collinearity.vif, 6),
        default=None,
    )
    vif = 1.0 if most_collinear is None else most_collinear.vif
    make_check = partial(Check, "multicollinearity", "numeric VIF", vif, None)
    if most_collinear is None or vif <= HIGH_VIF_THRESHOLD:
        return make_check(f"below {HIGH_VIF_THRESHOLD:g}")
    finding = " ".join(build_collinearity_notes(variance_inflation))
    return make_check(f"above {HIGH_VIF_THRESHOLD:g}", vif, finding)
