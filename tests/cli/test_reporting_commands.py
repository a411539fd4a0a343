"""The diagnostic commands and table options of the REPL and the command line.

The oracles are statsmodels, pandas, and the Python API for layout.
"""

import runpy

import docx
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from cli_support import run_session, run_shell_command
from support import assert_close

import formulareg as fr

FORMULA = "prestige ~ income + education"


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def session():
    return run_session("use carData::Duncan", FORMULA)


@pytest.fixture
def duncan():
    return fr.read("carData::Duncan")


def extract_table(outcome):
    """Return the first table of `outcome`, indexed by its first column."""
    table = outcome.table.report.sections[0]
    return pd.DataFrame(table.rows, columns=table.header).set_index(table.header[0])


def test_diagnostic_commands_show_the_most_extreme_rows_first(session, duncan):
    reference_fit = smf.ols(FORMULA, duncan).fit()
    influence = reference_fit.get_influence()
    outliers = extract_table(session.execute_line("outliers"))
    assert outliers.index[0] == "minister"
    assert_close(outliers.iloc[:, [0, 2]], reference_fit.outlier_test(order=True).iloc[:10, [0, 2]])
    cooks_distances = extract_table(session.execute_line("influence")).cooks_d
    assert_close(cooks_distances, np.sort(influence.cooks_distance[0])[::-1][:10])
    dfbetas = extract_table(session.execute_line("dfbetas"))
    assert list(dfbetas.index[:2]) == ["minister", "conductor"]
    session.execute_line("dfbetas > all.csv")
    assert_close(pd.read_csv("all.csv", index_col=0), influence.dfbetas)


def test_filter_drops_rows_by_label(session, duncan):
    session.execute_line('filter index not in ["minister", "conductor"]')
    session.execute_line(FORMULA)
    expected = smf.ols(FORMULA, duncan.drop(["minister", "conductor"])).fit()
    assert_close(session.state.get_model().params, expected.params)


def test_back_transformed_means_are_geometric_means(session, duncan):
    session.execute_line("log(prestige) ~ type")
    expected = np.exp(np.log(duncan.prestige).groupby(duncan.type).mean())
    assert_close(
        extract_table(session.execute_line("means type scale=original")).iloc[:, 0], expected
    )
    ratios = extract_table(session.execute_line("pairs type adjust=dunnett scale=original"))
    assert_close(ratios.iloc[:, 0], expected.iloc[1:] / expected.iloc[0])


def test_commands_pass_their_options_and_export_them(session, duncan, capsys):
    session.execute_line("log(prestige) ~ income * education")
    models = {
        "m1": fr.ols(FORMULA, duncan),
        "m2": fr.ols("log(prestige) ~ income * education", duncan),
    }
    first, second = models.values()
    expected_texts = {
        "summary exponentiate digits=2 stars=0.1,0.01": second.summary(
            exponentiate=True, digits=2, stars=[0.1, 0.01]
        ).as_text(80),
        "compare m2 exponentiate stars digits=2": fr.compare(
            {"m2": second}, exponentiate=True, stars=True, digits=2
        ).as_text(80),
        "describe income by=type": str(fr.table(fr.describe(duncan, "income", by="type"))),
        "boxcox m1": fr.table(first.estimate_boxcox().rename("Box-Cox")).as_text(80),
        "plot coefficients exponentiate": second.plot_text("coefficients", exponentiate=True),
        "plot slopes income education": second.plot_text("slopes", "income", "education"),
        **{
            f"plot {kind} m1": first.plot_text(kind)
            for kind in ("added_variable", "cooks", "boxcox")
        },
        "plot prestige ~ income": fr.look(duncan, "prestige", "income").plot_text(),
        "plot prestige type": fr.look(duncan, "prestige", "type").plot_text(),
        "look prestige income education": fr.look(
            duncan, ["prestige", "income", "education"]
        ).plot_text(),
    }
    for line, expected in expected_texts.items():
        assert session.execute_line(line).text == expected, line
    session.execute_line("export steps.py")
    runpy.run_path("steps.py")
    assert capsys.readouterr().out.endswith("\n".join([*expected_texts.values(), ""]))


@pytest.mark.parametrize(
    "command", ["summary", "compare", "outliers", "diagnose", "models", "head"]
)
def test_tables_are_written_as_word_and_excel(session, command):
    expected = "m1" if command == "models" else "Breusch-Pagan" if command == "diagnose" else None
    expected = expected or ("minister" if command in ("outliers", "head") else "education")
    for suffix in ("docx", "xlsx"):
        assert not session.execute_line(f"{command} > table.{suffix}").text
    word_cells = [
        cell.text
        for table in docx.Document("table.docx").tables
        for row in table.rows
        for cell in row.cells
    ]
    sheets = pd.read_excel("table.xlsx", None, header=None, engine="calamine")
    assert expected in " ".join(word_cells)
    assert expected in " ".join(sheet.to_csv() for sheet in sheets.values())


@pytest.mark.slow
def test_command_line_formats_the_summary_and_the_report(duncan, tmp_path):
    formula = "I(prestige > 50) ~ income"
    command = f"formulareg fit '{formula}' carData::Duncan --family binomial --exponentiate"
    fit = fr.glm(formula, duncan, family="binomial")
    expected = fit.summary(exponentiate=True, digits=2, stars=True)
    assert run_shell_command(f"{command} --digits 2 --stars") == f"{expected.as_text(80)}\n"
    assert not run_shell_command(f"{command} --digits 2 --stars -o table.md --report shell.html")
    assert (tmp_path / "table.md").read_text() == f"{expected.as_markdown()}\n"
    run_session(
        "use carData::Duncan", f"{formula}, family=binomial", "report my page.html exponentiate"
    )
    for name in ("shell.html", "my page.html"):
        assert "odds ratio" in (tmp_path / name).read_text().lower()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--diagnose --stars", "formats the summary"),
        ("--show vif --diagnose -o t.csv", "one table"),
        ("--format json -o t.csv", "Omit --format"),
        ("--show 'plot qq' --format json", "requires a table"),
        ("--show 'export a.py'", "formulareg run"),
    ],
)
def test_command_line_rejects_conflicting_outputs(options, message):
    with pytest.raises(fr.SettingError, match=message):
        run_shell_command(f"formulareg fit '{FORMULA}' carData::Duncan {options}")


def test_model_list_shows_nondefault_settings(session):
    session.execute_line("cov_type=HC3")
    assert "ols cov_type=HC3" in session.execute_line("models").message


def test_exported_profile_intervals_have_the_same_header(tmp_path, capsys):
    session = run_session("use marketing", "I(Sales > 14) ~ TV, family=binomial")
    text = session.execute_line("confint method=profile").text
    session.execute_line(f"export {tmp_path / 'script.py'}")
    runpy.run_path(str(tmp_path / "script.py"))
    assert text in capsys.readouterr().out
