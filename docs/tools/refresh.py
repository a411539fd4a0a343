"""Regenerate the printed output, figures and API tables of the manual.

Usage: python -m docs.tools.refresh [PAGE ...]
"""

import io
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from PIL import Image

from docs.tools import examples, reference

# These keep figures legible at about a third of the file size.
_DPI, _COLOR_COUNT = 80, 64


def update_page(page_path: Path) -> None:
    """Run the examples of a page, and overwrite its output blocks, API tables and figure files."""
    text = page_path.read_text(encoding="utf-8")
    if reference.MARKER in text:
        text = reference.render_page(text)
    segments, offset = [], 0
    for example in examples.run_examples(text, page_path.parent):
        start, end = example.output_span
        segments += [text[offset:start], example.actual_output]
        offset = end
        if example.image_path:
            _save_figure(example.figure, example.image_path)
    page_path.write_text("".join([*segments, text[offset:]]), encoding="utf-8")


def _save_figure(figure: Figure | None, path: Path) -> None:
    if figure is None:
        raise SystemExit(f"The example above {path.name} draws no figure.")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_DPI)
    image = Image.open(buffer).convert("RGB").quantize(_COLOR_COUNT, Image.Quantize.FASTOCTREE)
    image.save(path, optimize=True)


if __name__ == "__main__":
    matplotlib.use("Agg")
    for path in [Path(name).resolve() for name in sys.argv[1:]] or examples.PAGES:
        print(path.name)
        update_page(path)
