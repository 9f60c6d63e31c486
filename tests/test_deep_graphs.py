"""A deep graph that gradsan has looked at must die as quietly as one that it has not."""

import forks
import pytest

pytestmark = pytest.mark.slow

CHAIN = """
import gc, threading, weakref, gradsan
gc.disable()
def chain(w, width=1):
    states, first = [w * 1 for _ in range(width)], None
    for _ in range(6000):
        states = [(state + other).sin() for state, other in zip(states, reversed(states))]
        first = first or weakref.ref(states[0].untyped_storage())
    return sum(states), first
w = torch.ones((), requires_grad=True)
"""
LOOKS = {
    "watched forward": "with gradsan.watch(quiet=True): y, first = chain(w)",
    "watched backward": "y, first = chain(w)\n    with gradsan.watch(quiet=True): y.backward(retain_graph=True)",
    "ladder": "y, first = chain(w, 3)\n    with gradsan.watch(quiet=True): y.backward(retain_graph=True)",
    "describe": "y, first = chain(w)\n    gradsan.describe(y)",
    "trace": "y, first = chain(w)\n    gradsan.trace(y, w)",
    "keep": "y, first = chain(w)\n    gradsan.keep(y).backward()",
}
# A small stack makes a chain of 12,000 nodes as deadly as one of 200,000 on the usual stack.
PROGRAM = """
def main():
    {look}
    del y
    print(first() is None)
threading.stack_size(512 * 1024)
thread = threading.Thread(target=main)
thread.start()
thread.join()
"""


@pytest.mark.parametrize("name", LOOKS)
def test_it_is_freed_at_once_and_without_recursion(name, tmp_path, write):
    write(CHAIN + PROGRAM.format(look=LOOKS[name]))
    done = forks.forked("train.py", cwd=tmp_path)
    assert (done.status, done.out) == (0, "True\n"), done.err


def test_it_may_live_until_the_interpreter_ends(tmp_path, write):
    write("""
        w = torch.ones((), requires_grad=True)
        y = w
        for _ in range(50_000):
            y = (y * w).sin()
        y.backward()
        raise SystemExit(3)
    """)
    done = forks.fresh("-m", "gradsan", "run", "train.py", cwd=tmp_path)
    assert done.status == 3
    assert done.err == "gradsan: saw 1 backward pass; stopped by SystemExit, for which gradsan has no explanation\n"
