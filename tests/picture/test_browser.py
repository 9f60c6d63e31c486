"""The page and the inline drawings, as Chromium shows them."""

import re

import pytest
import torch

import gradsan
from gradsan import Event, Finding, Fix, Place
from gradsan._findings import Report
from gradsan._report.html import page as html_page

pytestmark = pytest.mark.slow

CARRIED = """
    cell, state = nn.Linear(4, 4), torch.zeros(2, 4)
    optimizer = torch.optim.SGD(cell.parameters(), 0.1)
    for step in range(3):
        state = torch.tanh(cell(state))
        loss = state.square().sum()
        loss.backward()
        optimizer.step()
"""

TRANSFORMER = """
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.norm = nn.MultiheadAttention(8, 2), nn.LayerNorm(8)
            self.up, self.down, self.memory = nn.Linear(8, 16), nn.Linear(16, 8), torch.zeros(3, 1, 8)

        def forward(self, x):
            context = torch.cat([self.memory, x])
            self.memory = x
            x = x + self.attention(x, context, context)[0]
            hidden = F.gelu(self.up(self.norm(x)))
            return x + self.down(hidden)

    model = nn.Sequential(nn.Embedding(9, 8), *(Block() for _ in range(12)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(2):
        loss = model(torch.randint(9, (3, 1))).square().mean()
        loss.backward()
        optimizer.step()
"""

UNROLLED = """
    cell, state = nn.RNNCell(2, 2), None
    optimizer = torch.optim.SGD(cell.parameters(), 0.1)
    for step in range(2):
        for x in torch.randn(1000, 1, 2):
            state = cell(x, state)
        state.sum().backward()
        optimizer.step()
"""

LEAK = """
    w, outputs = nn.Parameter(torch.ones(1000)), []
    for step in range(30):
        w.sum().backward()
        outputs.append(w.exp())
"""

ZERO = """
    w = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([w], 0.1)
    for step in range(10):
        x = w.round()
        for _ in range(1000):
            x = x + 1
        x.sum().backward()
        optimizer.step()
"""

# Texts that overlap each other, leave their drawing or their box, or are too small to read.
FLAWS = """() => [...document.querySelectorAll("svg")].flatMap((svg) => {
    const texts = [...svg.querySelectorAll("text")].filter((text) => text.textContent);
    const box = (element) => element.getBoundingClientRect();
    const within = (a, b) =>
        a.left >= b.left - 1 && a.right <= b.right + 1 && a.top >= b.top - 1 && a.bottom <= b.bottom + 1;
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top + 3 < b.bottom && b.top + 3 < a.bottom;
    return texts.filter((text) =>
        !within(box(text), box(text.closest(".box")?.querySelector("rect") ?? svg)) || box(text).height < 9
        || texts.some((other) => other !== text && meet(box(text), box(other)))
    ).map((text) => text.textContent);
})"""

HOSTILE = "</script></style></title><img src=x onerror=alert(1)>\"'&amp;<b>\x1b\u202e"


@pytest.mark.parametrize("source", [TRANSFORMER, UNROLLED, LEAK, ZERO], ids=["transformer", "unrolled", "leak", "zero"])
def test_large_graphs_stay_small_and_readable(drawn, show, source):
    finding, html = drawn(source)
    page = show(html)
    assert finding["picture"] and len(html.encode()) < 100_000
    assert page.locator("figcaption").first.inner_text() != "What happens where"
    assert page.evaluate(FLAWS) == []
    assert page.locator("svg").first.bounding_box()["height"] < 800


def test_the_drawing_tells_the_story_by_mouse_and_keyboard(drawn, show):
    page = show(drawn(CARRIED)[1])
    details = page.locator(".details")
    assert page.locator(".heading").all_text_contents() == ["iteration 1", "iteration 2"]
    assert page.locator(".box.freed .name").all_text_contents() == ["state"]
    assert page.locator(".link.crossing").count() == 1

    page.keyboard.press("Tab")
    assert re.search(r"state, train.py:5, iteration 1.*Tanh \[2, 4\].*0 bytes.*freed", details.inner_text(), re.S)
    page.keyboard.press("ArrowRight")
    assert details.inner_text().startswith("state, train.py:5, iteration 2")
    page.keyboard.press("ArrowDown")
    assert details.inner_text().startswith("loss")
    page.keyboard.press("End")
    assert "needed again" in details.inner_text()
    page.keyboard.press("Escape")
    assert details.inner_text().startswith("Select a part")
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.closest('figure')") is None

    page.locator(".box.freed").click()
    assert "cell.weight" in details.inner_text()
    assert page.locator("[aria-pressed=true]").count() == 1


def luminance(colour):
    channels = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    linear = [part / 12.92 if part < 0.04 else ((part + 0.055) / 1.055) ** 2.4 for part in channels]
    return sum(weight * part for weight, part in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


def test_light_dark_narrow_and_without_script(drawn, show):
    html = drawn(CARRIED)[1]
    for scheme in ("light", "dark"):
        page = show(html, color_scheme=scheme, viewport={"width": 380, "height": 700})
        paper = luminance(page.eval_on_selector("section", "e => getComputedStyle(e).backgroundColor"))
        assert (paper > 0.5) == (scheme == "light")
        for selector, paint in {"h2": "color", ".why": "color", ".kind .badge": "color", "svg .name": "fill"}.items():
            ink = luminance(page.eval_on_selector(selector, f"e => getComputedStyle(e).{paint}"))
            assert (max(ink, paper) + 0.05) / (min(ink, paper) + 0.05) > 4.5, selector
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        assert page.evaluate(FLAWS) == []
    assert show(html, java_script_enabled=False).locator(".box.freed").is_visible()


def test_the_text_of_findings_stays_text(show):
    text = HOSTILE + "\udc80"
    place = Place(text, 1, 3, 1, 9, None, text)
    events = (Event(text, place, 1, text), Event("needed", Place(text + "2", 2, source=text), 2, f"`{text}`"))
    fix = Fix("manual", text, text)
    finding = Finding(text, "error", f"`{text}` {text}", text, place, text, (text,), events, (text,), fix, (fix,))
    page = show(html_page.render(Report((finding, finding), (text,))))
    page.locator(".part").first.click()
    assert (page.locator("img").count(), page.locator("script").count(), page.locator("h2 b").count()) == (0, 1, 0)
    for selector in ("h2", ".details", ".code", ".why", "header li", "nav a"):
        assert "<img src=x onerror=alert(1)>\"'&amp;<b>\\x1b\\u202e" in page.locator(selector).first.text_content()


def test_the_source_of_a_program_stays_text(drawn, show):
    page = show(drawn(CARRIED.replace("cell(state))", "cell(state))  # </text></svg><img src=x>"))[1])
    assert page.locator("img").count() == 0
    assert "# </text></svg><img" in page.locator("svg .source").first.text_content()


def test_describe_and_trace_draw_inline_in_the_colours_of_the_notebook(show):
    weights = {HOSTILE: torch.ones(3, requires_grad=True)}
    hidden = weights[HOSTILE].exp()
    for _ in range(40):
        hidden = hidden.sigmoid()
    trace = gradsan.trace(hidden.sum(), weights)
    hidden.sum().backward()
    cards = "".join(each._repr_html_() for each in (gradsan.describe(hidden), trace, trace[0]))
    page = show(f'<meta charset="utf-8"><body style="background: black; color: rgb(250, 250, 0)">{cards}')
    assert (page.locator("svg").count(), page.locator("img, script").count()) == (3, 0)
    assert page.locator(".box.freed").count() > 1 and page.locator(".level.marked").count() == 2
    assert page.eval_on_selector("svg .name", "e => getComputedStyle(e).fill") == "rgb(250, 250, 0)"
    assert page.evaluate(FLAWS) == []
