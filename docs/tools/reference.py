"""Generation of the API page: summary tables for docs/api.md, and full entries for the site."""

import dataclasses
import inspect
from collections.abc import Iterator, Sequence

import formulareg as fr
from formulareg.solvers import get_setting_fields

MARKER = "<!-- The rest of this page comes from the docstrings: python -m docs.tools.refresh -->\n"
_SECTIONS = ("Fitting", "Other functions", "Results", "Solvers", "Errors", "For a new solver")
_ROW_OPTIONS = ("subset", "weights", "freq_weights", "missing", "time", "panel", "by", "env")

# The members that docs/writing-a-solver.md documents. The other members are internal.
_SOLUTION_FIELDS = ("facts", "notes", "tuned", "attributes")
_PLUGIN_MEMBERS = {
    "Block": ("x", "y", "w", "keys"),
    "Linear": ("intercept", "slopes", *_SOLUTION_FIELDS),
    "Moments": ("means", "cross", "total_weight", "total_cross"),
    "Problem": (
        *("intercept", "nobs", "width", "labels", "terms"),
        *("moments", "fold_moments", "split_moments", "folds"),
        *("reduce", "rows", "restricted", "without"),
    ),
    "Solution": (*_SOLUTION_FIELDS, "predict"),
}


def _classify_name(name: str) -> str:
    """Return the section of the API page that lists the public `name`."""
    obj = getattr(fr, name)
    if name in ("setting", "charts"):
        return "For a new solver"
    if not inspect.isclass(obj):
        is_fit_function = callable(obj) and "formula" in inspect.signature(obj).parameters
        return "Fitting" if is_fit_function and name != "design_matrices" else "Other functions"
    if issubclass(obj, (fr.Result, fr.Report)):
        return "Results"
    if issubclass(obj, Exception):
        return "Errors"
    if dataclasses.is_dataclass(obj) and obj.__module__.startswith("formulareg.solvers."):
        return "Solvers"
    return "For a new solver"


def _list_section_names(section: str) -> list[str]:
    names = sorted((name for name in fr.__all__ if _classify_name(name) == section), key=str.lower)
    if section == "Results":  # list each class after its base classes
        names.sort(key=lambda name: (name == "Report", len(getattr(fr, name).__mro__)))
    return names


def _find_public_base(cls: type) -> type:
    """Return the nearest base class of `cls` that formulareg exports, or `object`."""
    return next((base for base in cls.__mro__[1:] if base.__name__ in fr.__all__), object)


def _list_public_members(cls: type) -> list[str]:
    """List the public methods and properties that `cls` adds to its public base or redocuments."""
    bases = [base for base in cls.__mro__ if base not in _find_public_base(cls).__mro__]
    names = {
        name
        for base in bases
        for name, member in vars(base).items()
        if not name.startswith("_") and hasattr(member, "__get__")
    }
    return sorted(name for name in names if not _has_inherited_docstring(cls, name))


def _has_inherited_docstring(cls: type, name: str) -> bool:
    inherited = getattr(_find_public_base(cls), name, None)
    if inherited is None:
        return False
    return inspect.getdoc(inherited) == inspect.getdoc(getattr(cls, name))


def _format_summary(obj: object) -> str:
    paragraph = (inspect.getdoc(obj) or "").split("\n\n")[0]
    return " ".join(paragraph.split()).replace("|", r"\|")


def _format_parameter(parameter: inspect.Parameter) -> str:
    bare_parameter = parameter.replace(annotation=parameter.empty, default=parameter.empty)
    return str(bare_parameter) if parameter.default is parameter.empty else f"{bare_parameter}="


def _format_signature(name: str, obj: object) -> str:
    """Format a call as in `ols(formula, data, cov_type=, ...)`, with `...` for the row options."""
    if not inspect.isfunction(obj) and name not in _list_section_names("Solvers"):
        return name
    parameters = inspect.signature(obj).parameters
    has_row_options = "freq_weights" in parameters
    hidden_names = ("self", *_ROW_OPTIONS) if has_row_options else ("self",)
    formatted_parameters = [
        _format_parameter(parameter)
        for parameter in parameters.values()
        if parameter.name not in hidden_names
    ]
    if has_row_options:
        formatted_parameters.append("...")
    return f"{name}({', '.join(formatted_parameters)})"


def _format_table(owner: object, names: list[str]) -> str:
    objects = {name: getattr(owner, name) for name in names}
    rows = [
        f"| `{_format_signature(name, obj)}` | {_format_summary(obj)} |"
        for name, obj in objects.items()
    ]
    return "\n".join(["| name | what it is |", "|---|---|", *rows])


def _iter_result_tables() -> Iterator[str]:
    for name in _list_section_names("Results"):
        cls = getattr(fr, name)
        yield f"### {name}"
        yield _format_summary(cls)
        if (parent := _find_public_base(cls)) is not object:
            yield f"It has the members of `{parent.__name__}`, and these:"
        yield _format_table(cls, _list_public_members(cls))


def _iter_section_tables(section: str) -> Iterator[str]:
    if section == "Results":
        yield from _iter_result_tables()
    else:
        yield _format_table(fr, _list_section_names(section))


def _list_site_members(section: str, name: str) -> Sequence[str] | None:
    """Return the members that the site shows for `name`, or None to show all public members."""
    if section == "Results":
        return _list_public_members(getattr(fr, name))
    if section == "Solvers":
        return [*get_setting_fields(getattr(fr, name)), "solve"]
    return _PLUGIN_MEMBERS.get(name)


def _iter_directives(section: str) -> Iterator[str]:
    """Yield the mkdocstrings directive for each name in `section`."""
    for name in _list_section_names(section):
        directive = f"::: formulareg.{name}"
        if (members := _list_site_members(section, name)) is not None:
            member_list = f"[{', '.join(members)}]"
            directive += f"\n    options: {{inherited_members: true, members: {member_list}}}"
        yield directive


def render_page(text: str, *, for_site: bool = False) -> str:
    """Return the API page `text` with everything after `MARKER` regenerated.

    The generated part is mkdocstrings directives if `for_site` is true, and otherwise tables.
    """
    iter_blocks = _iter_directives if for_site else _iter_section_tables
    body = [block for section in _SECTIONS for block in (f"## {section}", *iter_blocks(section))]
    return text[: text.index(MARKER)] + MARKER + "\n" + "\n\n".join(body) + "\n"
