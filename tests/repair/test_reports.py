"""The stored reports of `gradsan fix` hold its repairs."""

import html
import io
import json
import re
import shutil
import subprocess
import textwrap

import pytest

from gradsan._cli.main import main
from gradsan._findings import Finding, Fix, Rejection, Repair, Replacement, Report, Trials
from gradsan._repair import files
from gradsan._report import json_format, sarif
from gradsan._report.html import page

ALL_REPORTS = ("--json", "r.json", "--sarif", "r.sarif", "--html", "r.html")


def applied(change, data, encoding="utf-8"):
    """A file's text after one of SARIF's `artifactChanges`."""
    text = data.decode(encoding)
    mark = "\ufeff" if text.startswith("\ufeff") else ""
    text = text.removeprefix(mark)
    lines = io.StringIO(text, newline="").readlines()
    for replacement in reversed(change["replacements"]):
        region = replacement["deletedRegion"]
        start, end = (
            sum(map(len, lines[: region[f"{n}Line"] - 1])) + region[f"{n}Column"] - 1 for n in ("start", "end")
        )
        text = text[:start] + replacement["insertedContent"]["text"] + text[end:]
    return (mark + text).encode(encoding)


def report_with(*repairs, rejected=(), choice=""):
    return Report((Finding("stale-graph", "error", "message", None, None, trials=Trials(repairs, rejected, choice)),))


def test_each_format_holds_the_repair(fix, stale, tmp_path, monkeypatch):
    done = fix(stale, "--write", *ALL_REPORTS)
    (finding,) = json.loads((tmp_path / "r.json").read_text())["findings"]
    (repair,) = finding["trials"]["repairs"]
    assert (repair["status"], repair["diff"], repair["includes_others"]) == ("written", done.out, False)
    assert finding["fix"]["kind"] == repair["fix"]["kind"] == "recompute"
    rejected = [f"{one['title']}: {one['reason']}" for one in finding["trials"]["rejected"]]
    assert rejected and len(repair["checks"]) > 1
    shown = html.unescape(re.sub("<[^>]*>", "", (tmp_path / "r.html").read_text()))
    assert done.out.rstrip() in shown
    for sentence in (repair["title"], *repair["checks"], *rejected):
        assert sentence in done.said and sentence.replace("`", "") in shown
    (result,) = json.loads((tmp_path / "r.sarif").read_text())["runs"][0]["results"]
    assert applied(result["fixes"][0]["artifactChanges"][0], done.before) == done.after

    monkeypatch.chdir(tmp_path)
    main(["merge", "--json", "again.json", "--sarif", "again.sarif", "r.json"])
    assert json.loads((tmp_path / "again.json").read_text())["findings"] == [finding]
    assert json.loads((tmp_path / "again.sarif").read_text())["runs"][0]["results"] == [result]


def test_the_fix_of_a_later_fault_applies_to_the_file_as_it_was(fix, stale, tmp_path):
    second = """
        net, losses = nn.Linear(2, 1), []
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for x in torch.randn(4, 3, 2):
            optimizer.zero_grad()
            h = net(x).sigmoid()
            h *= 2
            h.sum().backward()
            optimizer.step()
        """
    done = fix(textwrap.dedent(stale) + textwrap.dedent(second), "--write", *ALL_REPORTS)
    _, later = json.loads((tmp_path / "r.sarif").read_text())["runs"][0]["results"]
    assert "lines are counted with 1 earlier repair made" in later["message"]["text"]
    assert "with the other repairs" in later["fixes"][0]["description"]["text"]
    assert applied(later["fixes"][0]["artifactChanges"][0], done.before) == done.after


@pytest.mark.parametrize(
    ("head", "newline", "encoding"),
    [("", "\n", "utf-8"), ("\ufeff", "\r\n", "utf-8"), ("", "\r", "utf-8"), ("# coding: latin-1\n", "\n", "latin-1")],
)
def test_an_edit_applies_in_any_encoding_and_with_any_line_ending(tmp_path, monkeypatch, head, newline, encoding):
    old, new = (
        (head + text).replace("\n", newline).encode(encoding)
        for text in ("a = 'é'\n\f\nb = 1\nc = 'ü'", "a = 'è'\n\f\nx = 0\nb = 1\nc = 'ü'\nd = 2")
    )
    monkeypatch.chdir(tmp_path)
    path = tmp_path.resolve() / "my model.py"
    before, after = {str(path): old}, {str(path): new}
    diff = files.patch_text(before, after)
    repair = Repair("edit", "chosen", Fix("copy", ""), diff, replacements=tuple(files.replacements(before, after)))
    (run,) = json.loads(sarif.render(report_with(repair)))["runs"]
    assert applied(run["results"][0]["fixes"][0]["artifactChanges"][0], old, run["artifacts"][0]["encoding"]) == new
    assert diff.encode(encoding) == files.patch(before, after)
    if shutil.which("patch"):
        path.write_bytes(old)
        subprocess.run(["patch", "-p0", "--binary", "--batch"], input=files.patch(before, after), check=True)
        assert path.read_bytes() == new


def test_users_text_stays_text():
    text = "</pre><img src=x> [link](1) {0} \x1b[2J"
    edit = Replacement("a.py", 1, 2, 1, text)
    repair = Repair(text, "offered", Fix("copy", text, text), f"+{text}\n", (text,), text, 1, (edit,))
    report = report_with(repair, rejected=(Rejection(text, text),), choice=text)
    assert json_format.parse(json_format.render(report), "r.json") == report
    shown = page.render(report)
    assert "<img" not in shown and "\x1b" not in shown and shown.count("&lt;img") == 8
    (fix,) = json.loads(sarif.render(report))["runs"][0]["results"][0]["fixes"]
    assert r"\[link\](1) {{0}}" in fix["description"]["text"]
    assert fix["artifactChanges"][0]["replacements"][0]["insertedContent"]["text"] == text


@pytest.mark.parametrize("trials", [3, {"repairs": [{}]}, {"rejected": [{"title": 1, "reason": ""}]}])
def test_damaged_trials_are_refused(tmp_path, trials):
    document = json.loads(json_format.render(report_with()))
    document["findings"][0]["trials"] = trials
    (tmp_path / "r.json").write_text(json.dumps(document))
    assert main(["merge", str(tmp_path / "r.json")]) == 2
