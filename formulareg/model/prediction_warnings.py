"""The warnings about rows that have no prediction or no interval."""

from collections.abc import Callable
from dataclasses import dataclass, field

from formulareg.errors import emit_warning
from formulareg.messages import format_count
from formulareg.type_aliases import MaskArray


@dataclass
class PredictionWarnings:
    """Counts of the rows with a NaN prediction or interval, by cause.

    Attributes
    ----------
    violation_masks : list of ndarray of shape (n_violating_rows, n_dependencies)
        For each block, the linear dependencies that its non-estimable rows violate.
    no_interval_count : int
        Rows with a finite prediction whose variance the robust covariance cannot estimate.
    no_covariance_count : int
        Rows with a finite prediction and a NaN variance, from a solution with no error variance.
    unfitted_group_count : int
        Rows of a `by=` group that has no fit.
    dropped_level_count : int
        Rows with a fixed-effect level that the fit dropped. Counted only if `unseen` is "raise".
    unlinked_count : int
        Rows whose fixed-effect levels are not connected, or lack a varying slope that they need.
    separated_count : int
        Rows whose linear predictor is infinite because of separation, and that have no interval.
    """

    violation_masks: list[MaskArray] = field(default_factory=list)
    no_interval_count: int = 0
    no_covariance_count: int = 0
    unfitted_group_count: int = 0
    dropped_level_count: int = 0
    unlinked_count: int = 0
    separated_count: int = 0

    def emit_warnings(self, warn_about_violations: Callable[[str, list[MaskArray]], None]) -> None:
        """Warn for each cause; `warn_about_violations` takes a message prefix and the masks."""
        if masks := self.violation_masks:
            rows_text = format_count(sum(map(len, masks)), "row")
            warn_about_violations(f"The prediction is not estimable for {rows_text}", masks)
        for row_count, message in (
            (self.unfitted_group_count, "The prediction is NaN for {} of a group with no fit."),
            (
                self.separated_count,
                "The interval is NaN for {} whose fitted mean is at a bound (separation).",
            ),
            (
                self.dropped_level_count,
                "The prediction is NaN for {} of a level that the fit dropped.",
            ),
            (
                self.unlinked_count,
                "The prediction is not estimable for {}, and is NaN: their fixed-effect levels "
                "are not connected in the training data, or have a varying slope with no estimate.",
            ),
            (
                self.no_interval_count,
                "The interval is NaN for {}: a robust variance cannot be estimated from one row "
                "or one cluster.",
            ),
            (
                self.no_covariance_count,
                "The interval is NaN for {}: the covariance of the coefficients is undefined.",
            ),
        ):
            if row_count:
                emit_warning(message.format(format_count(row_count, "row")))
