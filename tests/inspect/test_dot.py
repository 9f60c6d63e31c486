import json
import shutil
import subprocess

import pytest
import torch

import gradsan

ODD = 'a"b\\N&lt;]; evil -> {x}'


def results():
    w, spare = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    hidden = w.round()
    loss = (hidden * hidden).sum()
    return gradsan.describe(loss), gradsan.trace(loss, {ODD: w, "spare": spare})


def test_dot_has_every_node_and_edge():
    description, trace = results()
    assert description.to_dot().count("label=") == 4
    assert description.to_dot().count(" -> ") == 4
    assert 'label="hidden\\nRound [3]\\n2", color=red3' in trace.to_dot()


@pytest.mark.skipif(not shutil.which("dot"), reason="no Graphviz")
def test_graphviz_reads_it_and_shows_names_as_they_are():
    def laid_out(result):
        done = subprocess.run(["dot", "-Tjson"], input=result.to_dot(), capture_output=True, text=True, check=True)
        graph = json.loads(done.stdout)
        texts = [[step["text"] for step in node["_ldraw_"] if "text" in step] for node in graph["objects"]]
        return texts, len(graph["edges"])

    description, trace = map(laid_out, results())
    assert ["w", "leaf [3]"] in description[0]
    assert (trace[0][-2:], len(trace[0]), trace[1]) == ([[ODD, "zero, 0"], ["spare", "cut"]], 5, 3)
