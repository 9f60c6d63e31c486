import copy
import dataclasses
import pickle
import typing
from pathlib import Path

import pytest
import torch
from torch.autograd import grad
from torch.utils.data import DataLoader, random_split

import gradsan
from gradsan import LinearizedDataset

from .common import cuda, leaves, same


class Sample(typing.NamedTuple):
    x: torch.Tensor
    features: torch.Tensor
    extra: dict


@dataclasses.dataclass(frozen=True)
class Label:
    name: str
    atoms: torch.Tensor


def describe(x):
    return ((x[:, None] - x).square().sum(2, True) * x.new_tensor([-0.2, -0.5])).exp().sum(1)


def prepare(x):
    return Sample(x, gradsan.linearize(describe, x), {"label": Label(f"n{len(x)}", torch.tensor(len(x)))})


@pytest.fixture
def data():
    return LinearizedDataset([torch.randn(count, 3, requires_grad=True) for count in (2, 5, 1, 3, 4, 3)], prepare)


def trains_exactly(batch, tolerance=1e-12):
    weight = batch.x.new_tensor([0.3, -0.8], requires_grad=True)
    sizes = batch.extra["label"].atoms.view(-1).tolist()

    def step(features):
        (forces,) = grad((features @ weight).sin().sum(), batch.x, create_graph=True)
        return features, forces, *grad(forces.square().sum(), weight)

    same(step(batch.features), step(torch.cat([describe(x) for x in batch.x.split(sizes)])), tolerance)


def test_shuffled_batches_of_mixed_sizes(data):
    loader = DataLoader(data, batch_size=4, shuffle=True, collate_fn=data.collate)
    for _ in range(3):
        names = []
        for batch in loader:
            trains_exactly(batch)
            names += batch.extra["label"].name
        assert sorted(names) == ["n1", "n2", "n3", "n3", "n4", "n5"]


def test_a_batch_serves_again_and_may_repeat_a_sample(data):
    with torch.no_grad():
        batch = data.collate([data[1], data[0], data[1]])
    trains_exactly(batch)
    trains_exactly(batch)


def test_a_repeated_sample_gets_a_gradient_of_its_own(data):
    batch = data.collate([data[1], data[1]])
    weights = torch.randn_like(batch.features)
    expected = torch.cat([describe(x) for x in batch.x.chunk(2)])
    same(grad(batch.features, batch.x, weights), grad(expected, batch.x, weights))


def test_samples_join_with_plain_cat(data):
    inputs = [sample.x for sample in data]
    found, expected = torch.cat([sample.features for sample in data]), torch.cat([describe(x) for x in inputs])
    same(grad(found.sin().sum(), inputs), grad(expected.sin().sum(), inputs))


def test_several_inputs_and_outputs_in_dicts():
    def fn(s):
        return {"both": s["x"].sin() * s["cell"][0].sum(), "volume": s["cell"][0].prod()}

    raw = [{"x": leaves(1, count, 2)[0], "cell": leaves(1, 1, 2)[0]} for count in (3, 1, 2)]
    samples = [{**gradsan.linearize(fn, s), **s} for s in raw]
    samples[1] = dict(reversed(samples[1].items()))
    batch = LinearizedDataset.collate(samples)
    expected = [grad(fn(s)["both"].square().sum() + fn(s)["volume"], [s["x"], s["cell"]]) for s in raw]
    for joined in (batch, LinearizedDataset([batch]).to("cpu")[0]):
        found = grad(joined["both"].square().sum() + joined["volume"].sum(), [joined["x"], joined["cell"]])
        same(found, [torch.cat(column) for column in zip(*expected, strict=True)])


def test_a_split_is_a_dataset_again(data):
    part = LinearizedDataset(random_split(data, [4, 2])[0])
    assert len(part) == 4
    trains_exactly(part.collate(part))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_moving_between_devices_and_dtypes(data, device):
    moved = data.to(device, torch.float32)
    assert (moved[0].x.dtype, moved[0].features.device.type) == (torch.float32, device)
    assert moved[0].extra["label"].atoms.dtype == torch.int64
    trains_exactly(moved.collate(moved), 1e-5)
    trains_exactly(moved.to(torch.float64).to("cpu")[1], 1e-5)
    trains_exactly(data[1])


def test_the_jacobian_itself_moves(data):
    sample = data.to("meta")[1]
    assert grad(sample.features.sum(), sample.x)[0].is_meta


def test_saving_and_loading(data, tmp_path):
    data = LinearizedDataset([*data, data.collate(data)])
    data.save(tmp_path / "data.pt")
    for loaded in (LinearizedDataset.load(tmp_path / "data.pt"), copy.deepcopy(data), pickle.loads(pickle.dumps(data))):
        assert len(loaded) == 7
        assert (type(loaded[1]), loaded[1].extra) == (Sample, {"label": Label("n5", torch.tensor(5))})
        trains_exactly(loaded[6])
        trains_exactly(loaded.collate(loaded[:6]))


def test_a_file_of_version_1_opens():
    data = LinearizedDataset.load(Path(__file__).with_name("version_1.pt"))
    assert [sample["name"] for sample in data] == ["pair", "triple"]
    for sample in data:
        x, features = sample["x"], sample["features"]
        same([features, *grad(features.sin().sum(), x)], [describe(x), *grad(describe(x).sin().sum(), x)])
        assert (sample["label"].name, sample["label"].parts) == ("a", (1, [2.5, None, True]))


def test_a_failed_save_loses_nothing(data, tmp_path, monkeypatch):
    path = tmp_path / "data.pt"
    data.save(path)
    with pytest.raises(TypeError, match="cannot save a sample that holds a set"):
        LinearizedDataset([(data[0], {1})]).save(path)
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        data.save(tmp_path / "missing" / "data.pt")
    monkeypatch.setattr(torch, "save", lambda stored, file: (file.write(b"half"), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        data.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert len(LinearizedDataset.load(path)) == 6


class Unpickled:
    def __reduce__(self):
        return pytest.fail, ("loading ran code from the file",)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda stored: stored.update(version=2), "version 2 of the format.*update gradsan"),
        (lambda stored: stored.pop("format"), "not written by LinearizedDataset.save"),
        (lambda stored: stored.update(samples=Unpickled()), "not written by LinearizedDataset.save"),
        (lambda stored: stored["samples"][0].pop("links"), "damaged"),
        (lambda stored: stored["samples"][0]["links"][0][3].add_(100), "damaged"),
        (lambda stored: stored["samples"][0].update(nest=("record", "absent", "Sample", {})), "import or define it"),
        (lambda stored: stored["samples"][0].update(nest=("record", "pathlib", "Path", {})), "import or define it"),
    ],
)
def test_bad_files_are_refused(data, tmp_path, spoil, words):
    path = tmp_path / "data.pt"
    data.save(path)
    stored = torch.load(path, weights_only=True)
    spoil(stored)
    torch.save(stored, path)
    with pytest.raises(ValueError, match=words):
        LinearizedDataset.load(path)


@pytest.mark.parametrize("length", [0, 3, 500])
def test_a_truncated_file_is_refused(data, tmp_path, length):
    path = tmp_path / "data.pt"
    data.save(path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match="damaged"):
        LinearizedDataset.load(path)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda s: s.x, "holds no result of gradsan.linearize"),
        (lambda s: s.features, "must hold the inputs"),
        (lambda s: (s.x, s.features / 2), "scale them inside `fn`"),
    ],
)
def test_samples_that_would_lose_a_gradient_are_refused(data, make, words):
    with pytest.raises(ValueError, match=words):
        LinearizedDataset(data, make)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda s: (s.x, s.features, s.x.detach().T), "put first the dimension that varies"),
        (lambda s: (s.x, s.features, list(s.x.detach())), "collate_fn=list"),
        (lambda s: s.features, "must hold the inputs"),
        (lambda s: (s.x, s.features if len(s.x) > 2 else s.features.detach()), "different inputs"),
        (lambda s: (s.x, s.features, torch.nn.Parameter(torch.ones(1))), "would not be trained"),
    ],
)
def test_samples_that_cannot_be_joined_are_refused(data, make, words):
    with pytest.raises(ValueError, match=words):
        data.collate([make(sample) for sample in data])


def test_a_moved_input_is_refused(data, tmp_path):
    data[0].x.detach().add_(1)
    for use in (lambda: data.collate(data), lambda: data.to("cpu"), lambda: data.save(tmp_path / "data.pt")):
        with pytest.raises(RuntimeError, match="changed in place after its Jacobian"):
            use()


def test_too_many_samples_are_refused_early():
    made = []
    with pytest.raises(MemoryError, match=r"Jacobians of 10,000 samples would take about 1\d\.\d MB"):
        LinearizedDataset(leaves(1, 4, 3) * 10_000, lambda x: (made.append(x), prepare(x)), max_bytes=1e6)
    assert len(made) < 10


def test_worker_processes_are_refused(data, monkeypatch):
    monkeypatch.setattr("gradsan._primitives.dataset.get_worker_info", object)
    with pytest.raises(RuntimeError, match="num_workers=0"):
        data[0]
