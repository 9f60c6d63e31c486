"""Under gradsan a program computes, warns and frees what it does without."""

import forks
import pytest

DIGEST = """
import hashlib
def digest(*tensors):
    parts = (bytes(t.detach().contiguous().view(-1).view(torch.uint8).tolist()) for t in tensors)
    print(hashlib.sha256(b"".join(parts)).hexdigest())
"""
# The gradsan command, which also says how many operations were taped: a watch that saw nothing changes nothing.
COUNTING_LAUNCHER = """
    import sys
    from gradsan._cli.main import main
    from gradsan._watch.tape_writer import TapeWriter
    real, taped = TapeWriter.begin, []
    def begin(*arguments):
        taped.append(None)
        return real(*arguments)
    TapeWriter.begin = begin
    status = main()
    print(f"our mode saw {len(taped)} operations", file=sys.stderr)
    sys.exit(status)
"""
PROGRAMS = {
    "gradients and random stream": """
        model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.GELU(), nn.Linear(16, 3))
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(230):
            optimizer.zero_grad()
            out = model(torch.randn(8, 6))
            (F.cross_entropy(out, torch.randint(3, (8,))) + out.square().sum().sqrt()).backward()
            optimizer.step()
        digest(*model.parameters(), *(p.grad for p in model.parameters()), torch.get_rng_state())
    """,
    "views whose base changes": """
        w = torch.randn(64, requires_grad=True)
        chunks = None
        for step in range(6):
            base = w * 1.7
            first, second = base[:48], base[16:]
            chunks = base.unbind()
            base.mul_(1.3)
            other = torch.randn(2, requires_grad=True).exp().sum().backward()
            print(torch.autograd._get_sequence_nr())
            (second.sin().sum() * 1e3 + base.cos().sum() + first.exp().sum()).backward()
            digest(w.grad)
    """,
    "transformer inference path": """
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 2).eval()
        padding = torch.tensor([[False, False, True], [False, False, False]])
        with torch.no_grad():
            digest(encoder(torch.randn(2, 3, 8), src_key_padding_mask=padding))
            if hasattr(torch.jit, "script"):  # gone in torch 2.16
                digest(torch.jit.script(layer.eval())(torch.randn(2, 3, 8)))
    """,
    "warnings": """
        import warnings
        x = torch.randn(4, 1, requires_grad=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            for step in range(3):
                F.mse_loss(x, torch.zeros(4))
                nn.Softmax()(x)
                F.softmax(x)
                torch.tensor(x)
                (x * 2).grad
                x.sum().backward(create_graph=True)
                nn.Linear(1, 1).state_dict(None, "", False)
        print(*((w.category.__name__, w.filename, w.lineno) for w in caught), sep="\\n")
    """,
    "lifetimes": """
        import gc, weakref
        gc.disable()
        class Marker: pass
        def train():
            model = nn.Linear(3, 3)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            kept = []
            for step in range(12):
                hidden, marker = model(torch.randn(2, 3)).tanh(), Marker()
                hidden.grad_fn.metadata["marker"] = marker
                refs = [weakref.ref(thing) for thing in (hidden, marker, hidden.untyped_storage())]
                loss = hidden.square().sum()
                loss.backward(retain_graph=True)
                optimizer.step()
                kept.append(loss if step % 2 else None)
                del hidden, marker, loss
                print([ref() is None for ref in refs])
            return [weakref.ref(thing) for thing in (model, model.weight, optimizer)]
        torch.optim.SGD([torch.zeros(1)])
        print([ref() is None for ref in train()])
    """,
    "a held locals()": """
        def train(rate=0.1):
            settings = locals()
            w = torch.ones(2, requires_grad=True)
            w.sum().backward()
            print(sorted(settings))
        train()
    """,
    "no user code runs": """
        class Loud:
            def __getattribute__(self, name): print("read", name); return object.__getattribute__(self, name)
            def __repr__(self): print("repr"); return ""
            @property
            def __class__(self): print("class"); return torch.Tensor
        class LoudList(list):
            def __iter__(self): print("iter"); return super().__iter__()
            def __getitem__(self, index): print("item")
        class Logged(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                print(getattr(func, "__name__", func))
                return super().__torch_function__(func, types, args, kwargs)
        loud = Loud()
        things = {loud: LoudList([Loud(), torch.ones(1)])}
        w = torch.ones(2, requires_grad=True)
        loss = (w.as_subclass(Logged) * w).sum()
        loss.backward()
        try: loss.backward()
        except RuntimeError: print("raised")
    """,
    "swapped tensors": """
        torch.__future__.set_swap_module_params_on_conversion(True)
        model = nn.Linear(2, 2)
        for dtype in (torch.float64, torch.float32):
            model(torch.ones(2, dtype=model.weight.dtype)).sum().backward()
            model.to(dtype)
            model.load_state_dict(nn.Linear(2, 2).state_dict())
        digest(model.weight)
    """,
    "other modes and devices": """
        class Counting(torch.overrides.TorchFunctionMode):
            calls = 0
            def __torch_function__(self, func, types, args=(), kwargs=None):
                Counting.calls += 1
                return func(*args, **(kwargs or {}))
        from torch.utils.flop_counter import FlopCounterMode
        w = torch.ones(2, 2, requires_grad=True)
        torch.set_default_device("cpu")
        for step in range(420):
            with Counting(), torch.device("cpu"):
                torch.autograd.grad((w @ w).sqrt().sum(), w)
        with torch.device("meta"):
            nn.Linear(2, 2)(torch.ones(2)).log().sum().backward()
        torch.set_default_device(None)
        with FlopCounterMode(display=False) as flops:
            (w @ w).log().sum().backward()
        print(Counting.calls, flops.get_total_flops(), torch.ones(1).device)
    """,
    "unusual tensors": """
        z = torch.randn(3, dtype=torch.complex64, requires_grad=True)
        sparse = torch.eye(3).to_sparse().requires_grad_()
        empty = torch.zeros(0, requires_grad=True)
        lazy = nn.LazyLinear(2)
        optimizer = torch.optim.SGD([z, empty, *lazy.parameters()], lr=0.1)
        for step in range(8):
            with torch.inference_mode():
                frozen = torch.randn(3).exp_()
            nested = torch.nested.as_nested_tensor([z.real, z.imag[:2]])
            jagged = torch.nested.as_nested_tensor([z.real[:, None], z.imag[:2, None]], layout=torch.jagged)
            parts = [z.conj().exp().abs(), torch.sparse.mm(sparse, torch.ones(3, 1)), empty, lazy(frozen.clone())]
            parts += [nested.to_padded_tensor(0.0), jagged.sin().values(), torch.eye(3).to_sparse_csr() @ z.real]
            optimizer.zero_grad()
            sum(part.sum() for part in parts).backward()
            optimizer.step()
        digest(torch.view_as_real(z), lazy.weight, torch.quantize_per_tensor(frozen, 0.1, 0, torch.qint8).dequantize())
    """,
    "tracing, export and transforms": """
        model = nn.Sequential(nn.Linear(3, 3), nn.Softmax(-1))
        x = torch.randn(2, 3)
        if hasattr(torch.jit, "trace"):
            print(torch.jit.trace(model, x).inlined_graph.str().count("aten::"))
        print(torch.fx.symbolic_trace(model).code)
        print(len(torch.export.export(model, (x,)).graph.nodes))
        digest(torch.func.hessian(lambda x: model(x).log().sum())(x))
        digest(torch.autograd.functional.jacobian(model, x, vectorize=True))
        with torch.autograd.forward_ad.dual_level():
            digest(torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(x, x))).tangent)
    """,
    "checkpoints are not rerun": """
        from torch.utils.checkpoint import checkpoint
        layer, calls = nn.Linear(3, 3), []
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        def block(x):
            calls.append(1)
            return layer(x).tanh()
        for step in range(10):
            checkpoint(block, torch.randn(3), use_reentrant=False).sum().backward(retain_graph=True)
            optimizer.step()
        print(len(calls))
    """,
    "profiler marks and zero_grad": """
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        class Counting(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                print(func.__name__)
                return func(*args, **(kwargs or {}))
        with torch.profiler.profile() as profile:
            for way in ((), (False,), (True,), (1, 2)):
                with torch.profiler.record_function("forward"):
                    model(torch.ones(2)).sum().backward()
                optimizer.step()
                try: optimizer.zero_grad(*way)
                except TypeError as error: print(error, len(__import__("traceback").extract_tb(error.__traceback__)))
                print(model.bias.grad)
        print([event.name for event in profile.events() if "#" in event.name or event.name == "forward"])
        with Counting():
            optimizer.zero_grad()
    """,
    "anomaly mode and a profiler": """
        import cProfile
        w = torch.ones(2, requires_grad=True)
        with cProfile.Profile():
            for step in range(220):
                w.exp().sum().backward()
        print(torch.is_anomaly_enabled(), __import__("sys").getprofile())
        with torch.autograd.detect_anomaly():
            try: (w * 0).sqrt().sum().backward()
            except RuntimeError as error: print(error)
    """,
}


@pytest.mark.parametrize("options", [[], ["--every-step"]], ids=["sampled", "every-step"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_same_output(name, options, tmp_path, write):
    write(PROGRAMS[name], prelude=forks.PRELUDE + DIGEST)
    plain = forks.forked("train.py", cwd=tmp_path)
    write(COUNTING_LAUNCHER, "launch.py", prelude="")
    watched = forks.forked("launch.py", "run", *options, "train.py", cwd=tmp_path)
    assert plain.status == 0, plain.err
    assert watched.status == 0, watched.err
    assert plain.out
    assert watched.out == plain.out
    assert watched.err.count("our mode saw") == 1
    assert "our mode saw 0 operations" not in watched.err
