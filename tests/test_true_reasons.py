"""Programs that invite a plausible and false report, each beside one for which that report is right."""

import textwrap

import pytest

TWO_PARTS = """
encoder, head = nn.Sequential(nn.Linear(3, 4), nn.Tanh()), nn.Linear(4, 1)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
"""
STEP = "optimizer.zero_grad(); loss.backward(); optimizer.step()"


def loop(start, *body, steps=6):
    lines = "".join(f"    {line}\n" for line in body)
    return f"{textwrap.dedent(start)}\nfor step in range({steps}):\n    x = torch.randn(2, 3)\n{lines}"


def marked_lines(done, finding):
    return [done.lines[event["line"] - 1].strip() for event in finding["events"]]


@pytest.mark.parametrize(
    ("body", "fix"),
    [
        (["seen.append({'code': encoder(x)})", "loss = sum(head(one['code']) for one in seen).mean()"], "recompute"),
        (["seen.append(encoder(x))", "loss = head(seen[0]).mean()"], "recompute"),
        (["code = encoder(x)", "seen.append(code)", "loss = head(torch.cat(seen)).mean() + code.sum()"], "detach"),
        (
            ["code = encoder(x)", "both = [*seen, code]", "loss = head(torch.cat(both)).sum()", "seen.append(code)"],
            "detach",
        ),
    ],
)
def test_a_memory_is_detached_only_if_nothing_trains_through_it_alone(diagnose, body, fix):
    finding = diagnose(loop(TWO_PARTS + "seen = []", *body, STEP)).only("carried-state", fix=fix)
    assert ("`encoder[0].weight`" in finding["fix"]["why"]) == (fix == "recompute")


class TestOptimizerWithoutGradients:
    def test_a_tensor_behind_a_cut_is_not_called_unused(self, diagnose):
        start = "net, offset = nn.Linear(3, 1), torch.zeros(3, requires_grad=True)\n"
        start += "optimizer = torch.optim.SGD([offset], lr=0.1)"
        done = diagnose(loop(start, "loss = net((x + offset).detach()).sum()", STEP))
        assert "cut by `.detach()`" in done.only("cut-graph", "offset")["message"]

    def test_a_derivative_inside_the_forward_pass_is_the_cut(self, diagnose):
        body = [
            "x.requires_grad_()",
            "(force,) = torch.autograd.grad(encoder(x).sum(), x)",
            "loss = head(torch.cat([force, force[:, :1]], 1)).sum()",
        ]
        diagnose(loop(TWO_PARTS, *body, STEP)).only("cut-graph", "encoder[0].weight", at="autograd.grad")

    def test_the_optimizer_of_a_teacher_is_outdated(self, diagnose):
        start = "import copy\nteacher = nn.Linear(3, 1)\noptimizer = torch.optim.SGD(teacher.parameters(), lr=0.1)\n"
        start += "student = copy.deepcopy(teacher)"
        done = diagnose(loop(start, "loss = (student(x) - teacher(2 * x).detach()).square().sum()", STEP))
        done.only("cut-graph", "student.weight", at="SGD")

    @pytest.mark.parametrize("before", ["pass", "encoder(x).sum().backward(inputs=[encoder[0].bias])"])
    def test_a_replaced_parameter_is_listed_once(self, diagnose, before):
        replace = f"if step == 0: {before}; encoder[0].weight = nn.Parameter(torch.randn(4, 3))"
        done = diagnose(loop(TWO_PARTS, replace, "loss = head(encoder(x)).sum()", STEP))
        names = [row["name"] for row in done.report["parameters"]]
        assert len(names) == len(set(names)) == 4, done.err


class TestWrittenLeaf:
    START = "signal = torch.randn(4, 3, requires_grad=True)\noptimizer = torch.optim.SGD([signal], lr=0.1)\n"

    def test_a_view_that_is_computed_with_is_rewritten(self, diagnose):
        program = loop(self.START, "window = signal[:2]", "window.sub_(0.5)", "loss = (window * x).sum()", STEP)
        finding = diagnose(program).only("inplace-overwrite", "window", "out-of-place")
        assert "`window` is a view of `signal`, which is trained" in finding["message"]
        assert "`window = window.sub(0.5)`" in finding["fix"]["action"]
        diagnose(program.replace("window.sub_(", "window = window.sub(")).assert_clean()

    def test_a_view_that_is_only_written_sets_the_leaf(self, diagnose):
        program = self.START + "row = signal[0]\nrow -= row.mean()\nrow /= row.norm()\nprint(row)"
        assert "`signal` itself" in diagnose(program).only("inplace-overwrite", fix="update-in-place")["fix"]["action"]


class TestStopAtNanGradient:
    def program(self, at, then):
        forward = f"loss = (head(encoder(x)).square() * (step not in {at})).sqrt().sum()"
        check = f"if not head.weight.grad.isfinite().all(): {then}"
        return loop(TWO_PARTS, forward, "optimizer.zero_grad(); loss.backward()", check, "optimizer.step()", steps=50)

    @pytest.mark.parametrize("step", [2, 45])
    def test_it_is_reported(self, diagnose, step):
        diagnose(self.program([step], "break")).only("nan-gradient", at="sqrt")

    def test_a_program_that_skips_such_steps_may_end_on_one(self, diagnose):
        diagnose(self.program([2, 49], "continue")).assert_clean()


class TestFailedBackward:
    FUNCTIONS = """
        class Slope(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, grad): return 2 * x * grad
            @staticmethod
            def backward(ctx, grad):
                FAULT
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x
            @staticmethod
            def backward(ctx, grad): return Slope.apply(*ctx.saved_tensors, grad)
        x = torch.randn(3, requires_grad=True)
    """
    SECOND = (
        "y = Square.apply(x)\n(slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)\nslope.sum().backward()"
    )
    FIRST = "y = Slope.apply(x, x)\ny.sum().backward()"

    @pytest.mark.parametrize(
        ("fault", "use", "kind"),
        [
            ("raise NotImplementedError", SECOND, "missing-derivative"),
            ("return grad.view(2, 2), None", SECOND, "unexplained-error"),
            ("if len(grad) % 2: raise ValueError('odd')", FIRST, "unexplained-error"),
        ],
    )
    def test_the_function_is_named(self, diagnose, fault, use, kind):
        done = diagnose(textwrap.dedent(self.FUNCTIONS).replace("FAULT", fault) + use)
        finding = done.only(kind, "Slope", at=fault)
        assert use.splitlines()[0] in marked_lines(done, finding)
        assert any("second derivative" in note for note in finding["notes"]) == (use is self.SECOND)


@pytest.mark.parametrize(
    ("program", "is_idle"),
    [
        ("torch.autograd.grad(encoder(x).sum(), [*encoder.parameters(), head.bias])", True),
        ("torch.autograd.grad(encoder(x).sum(), [head.bias])", False),
        ("y = encoder(x).sum()\nx.requires_grad = True\ntorch.autograd.grad(y, [encoder[0].bias, x])", False),
        (
            "fast = head.bias.detach().requires_grad_()\n"
            "torch.autograd.grad(head(encoder(x)).sum(), [head.weight, fast])",
            False,
        ),
    ],
)
def test_zeros_are_advised_only_for_an_input_that_takes_no_part(diagnose, program, is_idle):
    finding = diagnose(f"{TWO_PARTS}x = torch.randn(2, 3)\n{program}").only("cut-graph")
    assert ("materialize_grads" in finding["fix"]["action"]) == is_idle


def test_the_constant_of_another_branch_is_shown(diagnose):
    body = ["score = prior if step == 3 else head(encoder(x))", "loss = (score - x[:, :1]).square().mean()", STEP]
    done = diagnose(loop(TWO_PARTS + "prior = torch.rand(2, 1)", *body))
    assert "iteration 4" in done.only("cut-graph", "prior", "manual", at="prior = ")["message"]
