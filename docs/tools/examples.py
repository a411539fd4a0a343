"""Run the examples of a page, and compare what they print with what the page shows.

docs/editing.md describes the kinds of example.
"""

import io
import re
import shlex
import warnings
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from matplotlib import pyplot
from matplotlib.figure import Figure

import formulareg as fr
from formulareg.cli.main import cli
from formulareg.cli.output import run_line, run_lines
from formulareg.cli.session import Session

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

_EXAMPLE_PATTERN = re.compile(
    r"^```(?P<language>python|console|sh|formulareg)\n(?P<code>.*?)^```\n"
    r"(?P<output>\n```text\n.*?^```\n|)"
    r"(?:\n!\[[^\]]*\]\((?P<image>[^)]+)\))?",
    re.DOTALL | re.MULTILINE,
)
_PROMPT_LINE_PATTERN = re.compile(r"^(\$|\w+>) (.*)", re.MULTILINE)
_COMMAND_PATTERN = re.compile(r"(?:^|&& )formulareg (.*)", re.MULTILINE)
_NUMBER_PATTERN = re.compile(r"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
_HORIZONTAL_RULE_PATTERN = re.compile(r"([-=])\1{3,}")


@dataclass(frozen=True)
class ExampleResult:
    """The outcome of running one example.

    Attributes
    ----------
    output_span : tuple of int
        The start and end offsets of the example's output in the page. They are equal if the page
        shows no output.
    actual_output : str
        The text that belongs in `output_span`.
    image_path : Path or None
        The image that the page shows after the example.
    figure : Figure or None
        The last figure that the example drew.
    """

    output_span: tuple[int, int]
    actual_output: str
    image_path: Path | None
    figure: Figure | None


def run_examples(text: str, page_directory: Path) -> Iterator[ExampleResult]:
    """Run the examples in the Markdown `text` in order, in a temporary directory.

    Image links are resolved relative to `page_directory`.
    """
    namespace, session = {"__name__": "__main__"}, Session()
    with TemporaryDirectory() as temporary_directory:
        for match in _EXAMPLE_PATTERN.finditer(text):
            language, code = match["language"], match["code"]
            pyplot.close("all")
            with chdir(temporary_directory), _collect_output() as buffer:
                _execute_example(language, code, namespace, session)
            lines = buffer.getvalue().decode().splitlines()
            output = "".join(f"{line.rstrip()}\n" for line in lines)
            if language == "console":
                output_span, actual_output = match.span("code"), output
            elif language == "python" and output:
                output_span, actual_output = match.span("output"), f"\n```text\n{output}```\n"
            else:
                output_span, actual_output = match.span("output"), ""
            image_path = page_directory / match["image"] if match["image"] else None
            figure = pyplot.gcf() if pyplot.get_fignums() else None
            yield ExampleResult(output_span, actual_output, image_path, figure)


@contextmanager
def _collect_output() -> Iterator[io.BytesIO]:
    """Capture stdout, stderr and formulareg warnings, with fixed pandas display options."""
    buffer = io.BytesIO()  # binary, because `formulareg predict` writes bytes
    stream = io.TextIOWrapper(buffer, "utf-8", write_through=True)
    display_options = pd.option_context("display.width", 110, "display.max_columns", 20)
    with (
        redirect_stdout(stream),
        redirect_stderr(stream),
        display_options,
        warnings.catch_warnings(),
    ):
        # Ignore the warnings of other libraries, which depend on their versions.
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", fr.FormulaRegWarning)
        warnings.filterwarnings("error", category=RuntimeWarning, module="formulareg")
        warnings.showwarning = lambda message, category, *_: print(
            f"{category.__name__}: {message}"
        )
        yield buffer
    stream.detach()  # otherwise finalizing the stream would close the buffer


def _execute_example(
    language: str, code: str, namespace: dict[str, object], session: Session
) -> None:
    if language == "python":
        exec(code, namespace)
    elif language == "formulareg":
        run_lines(session, code.splitlines(), "the example")
    elif language == "console":
        _run_transcript(code, session)
    else:
        for arguments in _COMMAND_PATTERN.findall(code):
            _run_command(arguments)


def _run_transcript(transcript: str, session: Session) -> None:
    """Run the commands of a console transcript, printing each prompt and its output."""
    for index, (prompt, line) in enumerate(_PROMPT_LINE_PATTERN.findall(transcript)):
        if index:
            print()
        print(prompt, line)
        if prompt == "$":
            _run_command(line.removeprefix("formulareg "))
        else:
            run_line(session, line)


def _run_command(arguments: str) -> None:
    cli.main(shlex.split(arguments), "formulareg", standalone_mode=False)


def is_output_equivalent(expected: str, actual: str) -> bool:
    """Return whether two outputs match, up to whitespace and one unit in the last decimal place."""
    expected_tokens, actual_tokens = _tokenize_output(expected), _tokenize_output(actual)
    if len(expected_tokens) != len(actual_tokens) or expected_tokens[::2] != actual_tokens[::2]:
        return False
    return all(map(_is_close, expected_tokens[1::2], actual_tokens[1::2], strict=True))


def _tokenize_output(output: str) -> list[str]:
    """Split `output` into alternating text and number tokens, without whitespace.

    Horizontal rules are collapsed too, because the width of one number can change a table's layout.
    """
    return [
        "".join(token.split())
        for token in _NUMBER_PATTERN.split(_HORIZONTAL_RULE_PATTERN.sub("_", output))
    ]


def _is_close(expected: str, actual: str) -> bool:
    expected_value, actual_value = Decimal(expected), Decimal(actual)
    are_integers = expected.lstrip("-").isdigit() and actual.lstrip("-").isdigit()
    if are_integers:
        return expected_value == actual_value
    last_digit_unit = Decimal(10) ** min(
        expected_value.as_tuple().exponent, actual_value.as_tuple().exponent
    )
    # CSV output has full precision, and its last digits depend on the CPU.
    rounding_tolerance = abs(expected_value) * Decimal("1e-9")
    return abs(expected_value - actual_value) <= max(last_digit_unit, rounding_tolerance)
