"""The README's reports are real ones, and the links between pages hold."""

import os
import re
from pathlib import Path

import forks
import pytest

from gradsan._kinds.registry import KINDS
from gradsan._model.errors import Error

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_readme_shows_what_the_examples_print():
    reports = re.findall(r"```text\n(.*?)```", PAGES[0].read_text("utf-8"), re.S)
    for report, example in zip(reports, ["examples/forecaster.py", "examples/new_head.py"], strict=True):
        assert report in forks.forked("-m", "gradsan", "run", example, cwd=ROOT).err


def link_to(kind):
    return f"[`{kind}`](../src/gradsan/_kinds/{kind.replace('-', '_')}.md)"


def assert_rows(page, header, rows):
    """To renew the rows of the table with this header, run with UPDATE_SNAPSHOTS=1."""
    head = f"{header}\n| --- | --- |\n"
    before, after = page.read_text("utf-8").split(head)
    whole = before + head + "".join(rows) + re.sub(r"\A(\|.*\n)*", "", after)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        page.write_text(whole, "utf-8")
    assert page.read_text("utf-8") == whole


def test_the_index_of_kinds_is_whole():
    rows = [f"| {link_to(name)} | {kind.summary} |\n" for name, kind in KINDS.items()]
    assert_rows(ROOT / "docs/kinds.md", "| Kind | Cause |", rows)


def test_the_index_of_messages_is_whole():
    rows = []
    for error in Error:
        marks = " or ".join(f"`` {mark.strip()} ``" for mark in error.value.marks)
        rows.append(f"| {marks} | {', '.join(map(link_to, error.value.kinds))} |\n")
    assert_rows(ROOT / "docs/errors.md", "| The message contains | Kinds |", rows)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
