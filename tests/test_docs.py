"""The README's report is a real one, and the links between pages hold."""

import os
import re
from pathlib import Path

import forks
import pytest

from gradsan._kinds.registry import KINDS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_readme_shows_what_the_demo_prints():
    (report,) = re.findall(r"```text\n(.*?)```", PAGES[0].read_text("utf-8"), re.S)
    assert report in forks.forked("-m", "gradsan", "run", "examples/forecaster.py", cwd=ROOT).err


def test_the_index_of_kinds_is_whole():
    """To renew it, run with UPDATE_SNAPSHOTS=1."""
    index = ROOT / "docs/kinds.md"
    rows = [
        f"| [`{name}`](../src/gradsan/_kinds/{name.replace('-', '_')}.md) | {kind.summary} |\n"
        for name, kind in KINDS.items()
    ]
    whole = re.sub(r"(^\| \[`.*\n)+", "".join(rows), index.read_text("utf-8"), count=1, flags=re.M)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        index.write_text(whole, "utf-8")
    assert index.read_text("utf-8") == whole


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
