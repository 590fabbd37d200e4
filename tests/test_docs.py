"""The examples in the documentation run as they stand."""

import os
import re
import shlex
from pathlib import Path

import pytest
from commands import command

from tvm_reduce.building.tables import usage_of
from tvm_reduce.ops.declare import FUNCTIONS

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
EXCERPTS = "adding-a-reduction.md"


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.mark.parametrize(
    "page", sorted(page for page in PAGES if blocks(page) and page != EXCERPTS)
)
def test_examples_run(page, python, tmp_path, monkeypatch):
    if page == "deployment.md":
        monkeypatch.chdir(tmp_path)
        (build,) = (each for each in blocks(page, "sh") if "--op softmax" in each)
        command(os.environ["TVM_REDUCE_CACHE"], *shlex.split(build)[1:])
    assert python("\n".join([*blocks(page), "print('done')"])).endswith("done")


def test_the_exports_are_listed_as_they_are():
    for name in FUNCTIONS:
        listed = usage_of(name) in PAGES["deployment.md"]
        assert listed or usage_of(name).removeprefix(name) in (
            "(x, axis, out)",
            "(x, axis, correction, out)",
        )


def test_excerpts_are_the_real_code():
    assert len(blocks(EXCERPTS)) == 3
    for block in blocks(EXCERPTS):
        heading, code = block.split("\n", 1)
        assert code in (ROOT / heading.removeprefix("# ")).read_text()
