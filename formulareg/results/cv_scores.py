"""The table that `cross_validate` returns."""

import re

import numpy as np

from formulareg.decorators import wrap_public_members
from formulareg.messages import truncate_middle
from formulareg.reporting.render.charts import Chart, Layer, Line, Points
from formulareg.results.display_frames import ReportFrame
from formulareg.results.drawings import Drawable

_MAX_TICK_LABEL_LENGTH = 24


@wrap_public_members
class CrossValidationScores(Drawable, ReportFrame):  # type: ignore[misc]  # overrides plot
    """The table of `cross_validate`. Its `plot()` shows the held-out and training errors."""

    @property
    def notes(self) -> list[str]:
        """Messages about rows that were dropped for all models, or excluded from one score."""
        return list(self.attrs.get("notes", []))

    def _build_chart(self) -> Chart:
        metric = "deviance" if "train_deviance" in self else "mse"
        positions, held_out_scores = np.arange(len(self)), self[metric].to_numpy()
        layers: list[Layer] = [
            Line(positions, self[f"train_{metric}"].to_numpy(), 1, "training"),
            Line(positions, held_out_scores, 0, "cross-validated ± SE"),
            Points(positions, held_out_scores, 0, self["se"].to_numpy()),
        ]
        axis_label, tick_labels = _abbreviate_model_names(list(map(str, self.index)))
        return Chart(
            "Cross-validation",
            axis_label,
            "Mean squared error" if metric == "mse" else "Mean deviance",
            layers,
            x_ticks=tick_labels,
        )


def _abbreviate_model_names(names: list[str]) -> tuple[str, list[str]]:
    """Return an axis label with the common part of `names`, and a tick label for each name.

    If the names differ only in one number, the tick labels are those numbers. Otherwise, if any
    name is long, the leading words that all names share move to the axis label.
    """
    token_lists = [re.split(r"(\d+\.?\d*)", name) for name in names]
    if len(set(map(len, token_lists))) == 1:
        varying_indices = [
            i for i, texts in enumerate(zip(*token_lists, strict=True)) if len(set(texts)) > 1
        ]
        # `re.split` puts the captured numbers at the odd indices.
        if len(varying_indices) == 1 and (number_index := varying_indices[0]) % 2:
            pattern = "".join(
                [*token_lists[0][:number_index], "k", *token_lists[0][number_index + 1 :]]
            )
            prefix_match = re.fullmatch(r"([\w ]*?)[ =]*k", pattern)  # as in "degree 2"
            axis_label = prefix_match[1] if prefix_match else f"k in {pattern}"
            return axis_label, [tokens[number_index] for tokens in token_lists]
    word_lists = [name.split(" ") for name in names]
    is_varying = [
        len(set(texts)) > 1
        for texts in zip(*(name_words[:-1] for name_words in word_lists), strict=False)
    ]
    prefix_length = [*is_varying, True].index(True) if len(names) > 1 else 0
    if max(map(len, names)) <= _MAX_TICK_LABEL_LENGTH or not prefix_length:
        return "", names
    prefix = truncate_middle(" ".join(word_lists[0][:prefix_length]), 70)
    return f"Models that begin with {prefix}", [
        " ".join(name_words[prefix_length:]) for name_words in word_lists
    ]
