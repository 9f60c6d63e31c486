import doctest
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("name", ["guide.md", "inspect.md"])
def test_the_examples_print_what_the_page_says(name):
    text = (DOCS / name).read_text(encoding="utf-8").replace("\n```\n", "\n\n")
    examples = doctest.DocTestParser().get_doctest(text, {}, name, name, 0)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(examples, out=report.append)
    assert not failed, "".join(report)
    assert attempted == text.count("\n>>> ") > 0
