"""The examples in the documentation run as they stand."""

import os
import re
import shlex
from pathlib import Path

import pytest
from commands import command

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
        command(os.environ["TVM_REDUCE_CACHE"], *shlex.split(blocks(page, "sh")[-1])[1:])
    assert python("\n".join([*blocks(page), "print('done')"])).endswith("done")


def test_excerpts_are_the_real_code():
    assert len(blocks(EXCERPTS)) == 3
    for block in blocks(EXCERPTS):
        heading, code = block.split("\n", 1)
        assert code in (ROOT / heading.removeprefix("# ")).read_text()
