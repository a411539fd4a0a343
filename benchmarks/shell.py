"""Benchmarks of the command line and the REPL, including process startup."""

import json
import sys
import tempfile
from pathlib import Path

import pexpect

import formulareg as fr
from benchmarks.harness import (
    MARKETING_FORMULA,
    is_selected,
    make_marketing_data,
    report_duration,
    run_benchmark,
    run_command,
    time_call,
)

CLI_COMMAND = [sys.executable, "-m", "formulareg"]


def run_peer_script(library, fit_code, path, result_code):
    code = (
        f"import pandas as pd, {library}; d = pd.read_csv({str(path)!r}); "
        f"print({fit_code}.{result_code})"
    )
    return run_command(sys.executable, "-c", code)


def _spawn_repl(directory):
    env = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "XDG_STATE_HOME": directory}
    child = pexpect.spawn(CLI_COMMAND[0], CLI_COMMAND[1:], env=env)
    child.delayafterclose = child.delayafterterminate = 0
    child.expect("formulareg>")
    return child


def run():
    with tempfile.TemporaryDirectory() as directory:
        data, path = make_marketing_data(400), Path(directory, "data.csv")
        data.to_csv(path, index=False)
        log_likelihood_text = f"{fr.ols(MARKETING_FORMULA, data).llf:.4f}"[:6]

        def run_statsmodels_script():
            return run_peer_script(
                "statsmodels.formula.api as smf",
                f"smf.ols({MARKETING_FORMULA!r}, d).fit()",
                path,
                "summary()",
            )

        def has_expected_likelihood(cli_output, peer_output):
            return log_likelihood_text in cli_output and log_likelihood_text[:5] in peer_output

        run_benchmark(
            "`formulareg fit`, 400 rows, whole process",
            lambda: run_command(*CLI_COMMAND, "fit", MARKETING_FORMULA, path),
            "a statsmodels script",
            run_statsmodels_script,
            2.5,
            results_match=has_expected_likelihood,
        )
        run_benchmark(
            "the same through the REPL",
            lambda: run_command(*CLI_COMMAND, "repl", path, input=MARKETING_FORMULA),
            "a statsmodels script",
            run_statsmodels_script,
            2,
            results_match=has_expected_likelihood,
        )
        if is_selected("--help"):
            seconds, _ = time_call(lambda: run_command(*CLI_COMMAND, "--help"))
            report_duration("`formulareg --help`", seconds, limit_seconds=0.3)
        if is_selected("prompt"):
            children = []
            seconds, _ = time_call(lambda: children.append(_spawn_repl(directory)), 0.3)
            report_duration("the first prompt", seconds, limit_seconds=0.5)
            for child in children:
                child.terminate(force=True)
        if is_selected(name := "`formulareg fit`, a 200 MB CSV"):
            make_marketing_data(2_950_000).to_csv(path, index=False)
            run_benchmark(
                name,
                lambda: json.loads(
                    run_command(*CLI_COMMAND, "fit", MARKETING_FORMULA, path, "--format", "json")
                )["params"]["TV"],
                "read_csv with pyfixest",
                lambda: float(
                    run_peer_script(
                        "pyfixest as pf",
                        f"pf.feols({MARKETING_FORMULA!r}, d)",
                        path,
                        "coef()['TV']",
                    )
                ),
                3,
            )
