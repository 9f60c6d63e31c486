"""Check source text as a user's files, and compare the findings with the marks in that text."""

import re
from textwrap import dedent

from gradsan._static import checker

HEAD = """\
import argparse, collections, contextlib, copy, dataclasses, functools, itertools, random
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
"""
_MARK = re.compile(r"# <- ([\w-]+)")
_FILE = re.compile(r"^#--- (\S+)\n", re.MULTILINE)


def split(text, head=HEAD):
    """The text of main.py, and of a further file from each line like `#--- pkg/model.py` on."""
    parts = ["main.py", *_FILE.split(dedent(text))]
    return {name: head + body for name, body in zip(parts[::2], parts[1::2], strict=True)}


def write(folder, text, head=HEAD):
    files = split(text, head)
    for name, body in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(body, "utf-8")
    return files


def findings(folder):
    outcome = checker.check_files(sorted(str(path) for path in folder.rglob("*.py")))
    assert outcome.problems == [] and outcome.notes == []
    return outcome.findings()


def alarms(folder):
    found = [finding for finding in findings(folder) if finding.severity != "advice"]
    return {(f.location.file.removeprefix(f"{folder}/"), f.location.line, f.kind) for f in found}


def marks(files):
    """Each line that ends in `# <- kind`."""
    lines = ((name, number, line) for name, body in files.items() for number, line in enumerate(body.split("\n"), 1))
    return {(name, number, mark[1]) for name, number, line in lines if (mark := _MARK.search(line))}


def read_programs(path):
    """Programs by name. Each starts with `#=== name`, and has its repair in lines like `old  #=> new`."""
    parts = re.split(r"^#=== (.+)\n", path.read_text("utf-8"), flags=re.MULTILINE)[1:]
    return dict(zip(parts[::2], parts[1::2], strict=True))


def repaired(text):
    return re.sub(r"^( *)\S.*#=> (.*)$", r"\1\2", text, flags=re.MULTILINE)
