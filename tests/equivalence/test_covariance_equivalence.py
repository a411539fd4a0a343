"""Equivalent forms of a model agree under CR2 and Driscoll-Kraay standard errors."""

import numpy as np
import pytest
from cases import draw_case, draw_choice
from operations import ModelVariant
from support import write_parquet_parts
from test_equivalence import (
    ROW_DIAGNOSTICS,
    ROW_ORDER_OPERATIONS,
    assert_equivalent,
    build_variant,
    is_plain_glm,
    select_new_rows,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::formulareg.FormulaRegWarning")]

COVARIANCES = [
    {"cov_type": "CR2", "cluster": "firm"},
    {"cov_type": "CR2", "cluster": "g"},
    {"cov_type": "DK", "maxlags": 2, "time": "t"},
]


@pytest.fixture(params=range(9))
def case(request):
    """Return a least-squares or generalized linear case with one of `COVARIANCES`."""
    rng = np.random.default_rng([request.param, *request.node.originalname.encode()])
    solver = draw_choice(rng, ["ols", "glm"])
    case = draw_case(rng, lambda name, settings: name == solver and is_plain_glm(name, settings))
    case = case.with_options(cluster=None, time=None, panel=None, maxlags=None)
    return case.with_options(**COVARIANCES[request.param % len(COVARIANCES)])


def test_fixed_effects_equal_dummy_variables(case):
    if case.has_setting("bias_correction"):  # factors as terms are never corrected
        case = case.with_options(bias_correction=False)
    absorbed = build_variant(case.replace(absorbed_effects="g + period"))
    dummies = build_variant(case.replace(terms=[*case.terms, "C(g)", "C(period)"]))
    assert_equivalent(case, absorbed, dummies, {"residual_tests", *ROW_DIAGNOSTICS})


def test_frequency_weights_equal_repeated_rows(case):
    repeated_rows = case.data.loc[case.data.index.repeat(case.data["count"])]
    new_data = select_new_rows(case.data).assign(count=1)  # `score` weights them by this column
    counted = build_variant(case.with_options(freq_weights="count"), new_data)
    repeated = build_variant(case.replace(data=repeated_rows), counted.new_data)
    excluded = {"residual_tests", *ROW_ORDER_OPERATIONS, *ROW_DIAGNOSTICS}
    assert_equivalent(case, counted, repeated, excluded)


def test_streamed_fit_equals_in_memory_fit(case, tmp_path):
    in_memory, source = build_variant(case), write_parquet_parts(case.data, tmp_path)
    assert_equivalent(case, ModelVariant(case.fit(source), source, in_memory.new_data), in_memory)
