"""A saved dataset loads as it was saved, or is refused."""

import contextlib
import io
import os
import random
import zipfile
from pathlib import Path

import pytest
import torch
from torch.autograd import grad

import gradsan
from gradsan import LinearizedDataset

from .common import leaves, same


def describe(x):
    return x.sin().cumsum(0)


@pytest.fixture
def x():
    return leaves(1, 4, 2)[0]


@pytest.fixture
def path(tmp_path, x):
    LinearizedDataset([(x, gradsan.linearize(describe, x), "name")]).save(tmp_path / "data.pt")
    return tmp_path / "data.pt"


def assert_right(data, x):
    ((loaded, features, name),) = data
    assert name == "name"
    same([loaded, features, *grad(features.sin().sum(), loaded)], [x, describe(x), *grad(describe(x).sin().sum(), x)])


def is_refused(path, contents, x):
    """Whether a file with these contents is refused. One that is not must be right."""
    path.write_bytes(contents)
    try:
        data = LinearizedDataset.load(path)
    except ValueError as error:
        assert "damaged" in str(error)
        return True
    assert_right(data, x)
    return False


def flipped(contents, place, bits):
    return contents[:place] + bytes([contents[place] ^ bits]) + contents[place + 1 :]


@contextlib.contextmanager
def checksums_off():
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(True)


def test_a_flipped_bit_in_any_tensor_or_name_is_refused(path, x):
    contents = path.read_bytes()
    archive = zipfile.ZipFile(io.BytesIO(contents))
    places = [contents.index(archive.read(member), member.header_offset) for member in archive.infolist()]
    for place in [*places, contents.index(b"name")]:
        assert is_refused(path, flipped(contents, place, 1), x)


def test_damage_anywhere_is_harmless_or_refused(path, x):
    rng, contents = random.Random(0), path.read_bytes()
    places = rng.sample(range(len(contents)), 300)
    assert sum(is_refused(path, flipped(contents, place, 1 << rng.randrange(8)), x) for place in places) > 100


def test_a_tensor_marked_as_a_directory_is_refused(path, x):
    contents = path.read_bytes()
    attributes = contents.rindex(b"archive/data/0") - 8  # In the central directory, they come shortly before the name.
    assert is_refused(path, flipped(contents, attributes, 0x10), x)


def test_a_file_cut_short_anywhere_is_refused(path, x):
    contents = path.read_bytes()
    for length in [*range(0, len(contents), 97), len(contents) - 1]:
        assert is_refused(path, contents[:length], x)


def test_checksums_are_written_even_if_the_program_turned_them_off(path, x):
    with checksums_off():
        LinearizedDataset.load(path).save(path)
        assert not torch.serialization.get_crc32_options()
    contents = path.read_bytes()
    assert is_refused(path, flipped(contents, contents.index(x.detach().numpy().tobytes()), 1), x)


def test_a_file_saved_without_checksums_still_opens(path, x):
    with checksums_off():
        torch.save(torch.load(path, weights_only=True), path)
    assert_right(LinearizedDataset.load(path), x)


def test_a_loaded_dataset_does_not_depend_on_its_file(path, x):
    config = pytest.importorskip("torch.utils.serialization.config")
    with config.patch({"load.mmap": True}):
        data = LinearizedDataset.load(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_right(data, x)


def test_no_file_is_open_when_it_is_replaced(path, x, monkeypatch):
    """Windows refuses to replace an open file, or to rename one."""
    opened, replaced = [], []
    load, save, replace = torch.load, torch.save, Path.replace

    def replace_as_on_windows(source, target):
        replaced.append([file.closed for file in opened])
        return replace(source, target)

    monkeypatch.setattr(torch, "load", lambda file, **options: opened.append(file) or load(file, **options))
    monkeypatch.setattr(torch, "save", lambda contents, file: opened.append(file) or save(contents, file))
    monkeypatch.setattr(Path, "replace", replace_as_on_windows)
    LinearizedDataset.load(path).save(path)
    assert replaced == [[True, True]]
    assert os.listdir(path.parent) == [path.name]
    assert_right(LinearizedDataset.load(path), x)
