"""The manual is up to date: its output, figures, links and API page agree with the code.

The oracle for each documented output is the result of running its example.
"""

import re
import tomllib

import pytest
from support import ROOT

import formulareg as fr
from docs.tools import examples, reference, site

OUT_OF_DATE_MESSAGE = "Out of date. Run: python -m docs.tools.refresh"
API_PAGE = ROOT / "docs/api.md"
# The words that an R user would search for.
SEARCH_TERMS_BY_PAGE = {
    "generalized.md": [
        "logistic regression",
        "odds ratio",
        "predicted probability",
        "confusion matrix",
        "negative binomial",
        "overdispersion",
    ],
    "diagnostics.md": [
        "heteroscedasticity",
        "heteroskedasticity",
        "multicollinearity",
        "avPlots",
        "outlierTest",
        "Box-Cox",
        "Cook's distance",
    ],
    "effects.md": ["emmeans", "TukeyHSD", "Dunnett", "interaction plot", "average marginal effect"],
    "inference.md": ["robust standard errors", "vcovHC", "ANOVA"],
    "tables.md": ["stargazer"],
    "selection.md": ["stepAIC"],
    "rows.md": ["scatterplot matrix"],
}
parametrize_pages = pytest.mark.parametrize("page", examples.PAGES, ids=lambda page: page.name)


def read_page(page):
    return page.read_text(encoding="utf-8")


@parametrize_pages
def test_documented_output_matches_example_output(page):
    text = read_page(page)
    for example in examples.run_examples(text, page.parent):
        documented_output = text[slice(*example.output_span)]
        if not examples.is_output_equivalent(documented_output, example.actual_output):
            assert documented_output == example.actual_output, OUT_OF_DATE_MESSAGE
        if example.image_path:
            assert example.figure is not None


@parametrize_pages
def test_link_targets_exist(page):
    for link in re.findall(r"\]\(([^)#]+)", read_page(page)):
        assert (page.parent / link).exists()


def test_figures_come_from_examples_and_are_under_size_limit():
    manual = "".join(map(read_page, examples.PAGES))
    referenced_figures = re.findall(r"```\n\n!\[[^\]]*\]\((?:docs/)?figures/([^)]+)\)", manual)
    figures = sorted((ROOT / "docs/figures").iterdir())
    assert sorted(referenced_figures) == [figure.name for figure in figures]
    assert max(figure.stat().st_size for figure in figures) < 50_000


def test_readme_links_every_page():
    readme = read_page(ROOT / "README.md")
    pages = (ROOT / "docs").glob("*.md")
    assert [page.name for page in pages if f"(docs/{page.name})" not in readme] == []


def test_site_navigation_lists_every_page():
    sections = tomllib.loads(read_page(ROOT / "zensical.toml"))["project"]["nav"]
    listed_pages = [page for section in sections for pages in section.values() for page in pages]
    assert sorted(listed_pages) == sorted(site.render_pages())


@pytest.mark.parametrize(("page_name", "terms"), SEARCH_TERMS_BY_PAGE.items())
def test_page_contains_standard_search_terms(page_name, terms):
    text = " ".join(read_page(ROOT / "docs" / page_name).lower().split())
    assert [term for term in terms if term.lower() not in text] == []


def test_api_page_matches_docstrings():
    assert read_page(API_PAGE) == reference.render_page(read_page(API_PAGE)), OUT_OF_DATE_MESSAGE


def test_api_page_lists_every_public_name():
    entries = re.findall(r"^(?:\| `|### )(\w+)", read_page(API_PAGE), re.MULTILINE)
    assert [name for name in fr.__all__ if name not in entries] == []


def test_changelog_has_current_version():
    assert f"\n## {fr.__version__}\n" in read_page(ROOT / "CHANGELOG.md")


@pytest.mark.parametrize(
    ("documented_output", "actual_output", "should_match"),
    [
        ("TV  0.1234", "TV    0.1235", True),
        ("p 1.2e-31", "p 1.3e-31", True),
        ("20.37640512345678", "20.376405123456812", True),
        ("TV 0.1234", "TV 0.1236", False),
        ("TV 0.1234", "TV -0.1234", False),
        ("TV 0.1234", "Radio 0.1234", False),
        ("200 rows", "201 rows", False),
        ("TV 0.1234", "", False),
    ],
)
def test_output_comparison_tolerates_only_last_digit_differences(
    documented_output, actual_output, should_match
):
    assert examples.is_output_equivalent(documented_output, actual_output) == should_match
