"""NumPy's and SciPy's own tests, read from their installed packages and run against ours."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from numpy_adapters import SUITES

TESTS = Path(__file__).parent
SETTINGS = "[pytest]\naddopts = --noconftest -p no:cacheprovider -q --tb=short --disable-warnings"


def documented(suite):
    """The suite's column of the table in docs/accuracy.md."""
    text = (TESTS.parent / "docs/accuracy.md").read_text()
    table = text[text.index("| Outcome |") :].split("\n\n")[0]
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()
    )
    column = header.index(suite)
    return {row[0]: int(row[column]) for row in rows if row[column]}


@pytest.mark.parametrize("suite", SUITES)
def test_outcomes_are_as_documented(suite, tmp_path):
    settings, outcomes = tmp_path / "pytest.ini", tmp_path / "outcomes.json"
    settings.write_text(SETTINGS)
    options = [
        f"-c{settings}",
        "--rootdir=/",
        "-pnumpy_suites",
        f"--suite={suite}",
        f"--outcomes={outcomes}",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *SUITES[suite].tests_by_path],
        env=os.environ | {"PYTHONPATH": str(TESTS), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert Counter(json.loads(outcomes.read_text()).values()) == documented(suite)
