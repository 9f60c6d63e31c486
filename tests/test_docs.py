"""The README's report is a real one, and the links between pages hold."""

import os
import re
from pathlib import Path

import forks
import pytest

from gradsan._kinds.registry import KINDS
from gradsan._model.errors import Error

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_readme_shows_what_the_demo_prints():
    (report,) = re.findall(r"```text\n(.*?)```", PAGES[0].read_text("utf-8"), re.S)
    assert report in forks.forked("-m", "gradsan", "run", "examples/forecaster.py", cwd=ROOT).err


def link_to(kind):
    return f"[`{kind}`](../src/gradsan/_kinds/{kind.replace('-', '_')}.md)"


def assert_rows(page, first_character, rows):
    """To renew them, run with UPDATE_SNAPSHOTS=1."""
    text = page.read_text("utf-8")
    whole = re.sub(rf"(^\| {re.escape(first_character)}.*\n)+", lambda _: "".join(rows), text, count=1, flags=re.M)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        page.write_text(whole, "utf-8")
    assert page.read_text("utf-8") == whole


def test_the_index_of_kinds_is_whole():
    assert_rows(
        ROOT / "docs/kinds.md", "[", [f"| {link_to(name)} | {kind.summary} |\n" for name, kind in KINDS.items()]
    )


def test_the_index_of_messages_is_whole():
    rows = []
    for error in Error:
        marks = " or ".join(f"`` {mark.strip()} ``" for mark in error.value.marks)
        rows.append(f"| {marks} | {', '.join(map(link_to, error.value.kinds))} |\n")
    assert_rows(ROOT / "docs/errors.md", "`", rows)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
