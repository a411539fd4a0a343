"""The source of new rows for a fitted `ModelSpec`, with its lags and adstocks."""

from formulareg.data.sources.base import Source
from formulareg.design.encoding.apply_spec import require_columns
from formulareg.design.expressions import ensure_column
from formulareg.design.row_options import RowOptions
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.design.time_columns import add_time_columns


def prepare_new_source(
    source: Source, model_spec: ModelSpec, options: RowOptions, columns: list[str]
) -> Source:
    """Return a view of `source` that provides `columns`, given the fit's row `options`.

    Lagged columns are computed from `source` itself, which is then loaded into memory. An adstock
    continues from the training rows. Raise `DataError` if an input column is absent.
    """
    require_columns(list(model_spec.find_input_types(columns)), source.names)
    lag_spec = model_spec.lag_spec
    if lag_spec is None or not any(map(lag_spec.has_column, columns)):
        return source
    env = model_spec.interpreter.env
    source = options.add_time_and_panel_columns(source, env)
    for unit_expression in lag_spec.unit_columns:
        source = ensure_column(source, unit_expression, "by", env)
    return add_time_columns(source, lag_spec, columns, env)
