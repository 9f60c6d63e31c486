import difflib
from dataclasses import dataclass

import forks
import pytest


@dataclass
class Repair(forks.Outcome):
    before: bytes
    after: bytes

    @property
    def said(self):
        """The report, without its line breaks."""
        return " ".join(self.err.split())

    def _changed(self, mark):
        rows = difflib.ndiff(self.before.decode().splitlines(), self.after.decode().splitlines())
        return [row[2:].strip() for row in rows if row.startswith(mark)]

    @property
    def added(self):
        return self._changed("+ ")

    @property
    def removed(self):
        return self._changed("- ")


@pytest.fixture
def fix(tmp_path, write):
    """Run `gradsan fix` on a program, which begins with the prelude. Without a source, on train.py as it is."""

    def fix(source, *options, arguments=(), **env):
        path = tmp_path / "train.py" if source is None else write(source)
        before = path.read_bytes()
        done = forks.forked("-m", "gradsan", "fix", *options, path.name, *arguments, cwd=tmp_path, **env)
        assert "src/gradsan/_" not in done.err, done.err
        return Repair(done.status, done.out, done.err, before, path.read_bytes())

    return fix


@pytest.fixture
def stale():
    """A small program with one fault, whose repair moves one line."""
    return """
        positions, head = nn.Embedding(3, 2), nn.Linear(2, 1)
        optimizer = torch.optim.SGD([*positions.parameters(), *head.parameters()], lr=0.1)
        vectors = positions(torch.arange(3)).tanh()
        for step in range(5):
            optimizer.zero_grad()
            head(vectors + torch.randn(3, 2)).square().mean().backward()
            optimizer.step()
        """
