import io
import re

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

from pipeline.errors import InputError
from pipeline.index import holdout
from pipeline.index.holdout import History
from pipeline.sources import datasets, prepared
from pipeline.sources.settings import DataSettings
from tests import layouts, support
from tests.collection import Collection


def choose(hashes, strata, share=0.1, history=None):
    return holdout.choose(np.asarray(hashes, np.uint64), strata, share, history or History())


@pytest.mark.parametrize("seed", range(10))
def test_the_holdout_is_stratified_and_stable(seed):
    random = np.random.default_rng(seed)
    strata = random.choice(7, 3000, p=random.dirichlet(np.ones(7)))
    hashes = random.permutation(10**5)[:3000]
    held = choose(hashes, strata)
    assert held.sum() == 300
    assert np.abs(np.bincount(strata, held) - 0.1 * np.bincount(strata)).max() < 1
    assert (choose(hashes[30:], strata[30:]) != held[30:]).sum() <= 12
    order, renamed = random.permutation(3000), random.permutation(7)[strata]
    assert (choose(hashes[order], renamed[order]) == held[order]).all()


def test_the_holdout_is_capped_and_leaves_each_class_an_image():
    assert choose(np.arange(600_000), np.arange(600_000) % 1000).sum() == 50_000
    assert not choose(np.arange(50), np.arange(50)).any()


@pytest.mark.parametrize("seed", range(5))
def test_small_classes_give_images_whatever_their_names_and_sizes(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(2, 6, 2000)
    strata = np.repeat(np.arange(2000), sizes)
    held = choose(random.integers(0, 2**62, len(strata)), strata)
    for groups in (strata // 500, sizes[strata] - 2):
        assert np.bincount(groups, held) / np.bincount(groups) == pytest.approx([0.1] * 4, abs=0.03)


@pytest.mark.parametrize("seed", range(20))
def test_copies_and_known_images_keep_to_one_side(seed):
    random = np.random.default_rng(seed)
    hashes = random.integers(0, 300, 500).astype(np.uint64)
    strata = np.where(random.random(500) < 0.1, random.integers(0, 40, 500), hashes % 9).astype(int)
    held = choose(hashes[:300], strata[:300], 0.2)
    trained, validated = np.unique(hashes[:300][~held]), np.unique(hashes[:300][held])
    assert len(validated) and not np.isin(validated, trained).any()
    assert set(strata[:300][~held]) == set(strata[:300])

    history = History(trained, validated)
    assert (choose(hashes[:300], strata[:300], 0.5, history) == held).all()
    later = choose(hashes, strata, 0.2, history)
    assert not np.isin(hashes[later], [*trained, *hashes[~later]]).any()
    assert set(strata[~later]) == set(strata) and later[300:].any()


def test_images_that_were_all_held_out_can_be_trained_on():
    hashes = np.arange(100, dtype=np.uint64)
    assert choose(hashes, np.arange(100) % 2, history=History(validated=hashes)).sum() == 10


@pytest.mark.parametrize("format", ["BMP", "TIFF", "PPM", "JPEG", "PNG"])
def test_images_that_differ_only_in_the_middle_are_not_copies(format, tmp_path):
    """Scans and X-rays have black borders, so their files may have the same length and ends."""
    texture = np.random.default_rng(0).integers(0, 256, (160, 160), np.uint8)
    files = set()
    for number in range(60):
        pixels = np.zeros((640, 640), np.uint8)
        pixels[240:400, 4 * number : 4 * number + 160] = texture
        Image.fromarray(pixels).save(file := io.BytesIO(), format)
        files.add(support.write(tmp_path / f"{number % 2}/{number}.{format}", file.getvalue()))
    assert min(path.stat().st_size for path in files) > 8192
    assert len(set(datasets.read(DataSettings(data=str(tmp_path))).train.hashes())) == 60


def test_an_image_has_one_hash_in_every_layout(tmp_path):
    data = layouts.splits()
    found = {
        tuple(
            sorted(
                datasets.read(DataSettings(data=str(write(tmp_path / name, data)))).train.hashes()
            )
        )
        for name, write in (layouts.NAMED | layouts.NUMBERED).items()
    }
    assert [len(set(hashes)) for hashes in found] == [15]


@pytest.mark.parametrize("seed", range(10))
def test_groups_and_copies_are_never_parted(seed):
    random = np.random.default_rng(seed)
    hashes, groups = (random.integers(0, most, 600).astype(np.uint64) for most in (5000, 200))
    strata = np.where(groups % 10 == 3, 2, random.integers(0, 2, 600))
    history = holdout.History(np.unique(hashes[:10]))
    held = holdout.choose_groups(hashes, strata, groups, 0.2, history)
    assert not set(hashes[held]) & set(hashes[~held]) and set(groups[held]) & set(
        groups[~held]
    ) <= {0}
    assert 50 < held.sum() < 200 and set(strata[held]) == {0, 1, 2} and not held[:10].any()


def patients(column="patient_id"):
    d = Collection()
    rows = enumerate(d.add("p{i}_{n}.jpg", (20, 20, 20)))
    d.text("t.csv", f"file,label,{column}", (f"{p},{c},P{n % 20}" for n, (p, c, _) in rows))
    return d.root


def sides(data, **settings):
    dataset = datasets.open_dataset(DataSettings(data=str(data), **settings))
    return [
        {re.search(r"p(\d+)_", x.name(n))[1] for n in range(len(x))}
        for x in dataset.splits.values()
    ]


@pytest.mark.parametrize(
    ("column", "group_by"),
    [("Patient ID", ""), ("lesion", ""), ("farm", "farm"), ("farm", r"p(\d+)_")],
)
def test_a_column_or_a_pattern_gives_the_groups(column, group_by, caplog):
    train, validation = sides(patients(column), group_by=group_by)
    assert (len(train), len(validation)) == (18, 2) and "the hold-out parts no group" in caplog.text


def test_grouping_can_be_turned_off_but_not_misspelt():
    train, validation = sides(patients(), group_by="none")
    assert train & validation
    with pytest.raises(InputError, match="--group_by=patent names no column"):
        sides("d", group_by="patent")


def test_groups_survive_records_and_prepare(tmp_path):
    root = patients()
    rows = [
        {
            "image": {"bytes": x.read_bytes(), "path": x.name},
            "label": n % 2,
            "patient_id": x.name[:3],
        }
        for n, x in enumerate(sorted(root.glob("*.jpg")))
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "x.parquet")
    prepared.prepare(prepared.PrepareSettings(data=str(root), output="out", holdout=0))
    for data in (tmp_path, "out"):
        assert list(map(len, sides(data))) == [18, 2]
