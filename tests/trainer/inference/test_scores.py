"""A score is of images that the model has not seen, under the labels that they really have."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import trainer
from pipeline.errors import InputError
from pipeline.sources import imagenet, prepared
from tests import layouts, support
from tests.support import scores
from trainer.runs import checkpoint


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    """A run, its result, and its data: 3 classes of 30 images without splits, 10 % held out."""
    root = tmp_path_factory.mktemp("flat")
    data = support.write_folders(root / "data", support.examples(30))
    result = trainer.train(support.config(data=data, model_dir=root / "run", steps=20))
    return root / "run", result, data


def renamed_copy(data, target="renamed"):
    for number, path in enumerate(sorted(data.glob("*/*"), reverse=True)):
        support.write(Path(target, path.parent.name, f"moved/{number}.jpeg"), path.read_bytes())
    return Path(target)


@pytest.mark.parametrize("flags", [{}, {"holdout": 0.3}, {"split": "validation"}])
def test_evaluate_scores_what_the_run_held_out_under_any_names(flat, flags, caplog):
    run, result, data = flat
    lone = shutil.copy(run / "checkpoints/best.npz", "lone.npz")
    for weights, folder in ((run, data), (lone, renamed_copy(data))):
        found = scores(weights=weights, data=folder, **flags)
        assert (found["examples"], found["loss"]) == (9, pytest.approx(result["loss"], rel=1e-4))
    assert (
        "held out" if flags else "only the 9 of 90 images that the model was not"
    ) in caplog.text


def test_training_images_are_scored_only_when_asked_for(flat, trained_run, photos, caplog):
    run, _, data = flat
    assert [scores(weights=run, data=data, split=s)["examples"] for s in ("train", "all")] == [
        81,
        90,
    ]
    assert "trained on 81 of these 90" in caplog.text
    with pytest.raises(InputError, match=r"trained on all 60 .* --split=all"):
        scores(weights=trained_run, data=photos / "train")
    with pytest.raises(InputError, match="no test split"):
        scores(weights=trained_run, data=photos, split="test")


def three_splits(layout, root):
    splits = {
        name: support.examples(9, "test")[first:stop][::step]
        for name, (first, stop, step) in {
            "train": (0, 27, 3),
            "val": (1, 27, 6),
            "test": (2, 27, 9),
        }.items()
    }
    if layout == "npz":
        x, y = support.fashion(9, "test")
        parts = {"train": slice(0, 27, 3), "val": slice(1, 27, 6), "test": slice(2, 27, 9)}
        arrays = {"x": x, "y": np.array(support.CLASSES)[y]}
        np.savez(
            root / "d.npz",
            **{f"{k}_{s}": a[p] for k, a in arrays.items() for s, p in parts.items()},
        )
        return root
    rows = []
    for name, examples in splits.items():
        support.write_folders(root / "images" / name, examples)
        rows += [f"images/{name}/{label}/{stem}.jpg,{label},{name}" for stem, label, _ in examples]
        table = {"image": [x for *_, x in examples], "label": [label for _, label, _ in examples]}
        if layout == "parquet":
            pyarrow.parquet.write_table(pyarrow.table(table), root / f"{name}.parquet")
    if layout == "table":
        return support.write(root / "all.csv", "\n".join(["path,label,split", *rows]).encode())
    if layout in ("tar", "zip"):
        return shutil.make_archive(root / "packed", layout, root / "images")
    if layout == "parquet":
        shutil.rmtree(root / "images")
    return root


@pytest.mark.parametrize("layout", ["folders", "table", "tar", "zip", "parquet", "npz"])
def test_each_split_can_be_asked_for(trained_run, tmp_path, layout):
    flags = {"weights": trained_run, "data": three_splits(layout, tmp_path)}
    test, validation, train, whole = (
        scores(split=split, **flags) for split in ("test", "validation", "train", "all")
    )
    assert [x["examples"] for x in (train, validation, test, whole)] == [9, 5, 3, 17]
    total = sum(x["examples"] * x["loss"] for x in (train, validation, test))
    assert whole["loss"] == pytest.approx(total / 17, rel=1e-4)


def history(run):
    return checkpoint.Checkpoints(Path(run, "checkpoints")).latest().history


def test_later_runs_hold_out_the_same_images_and_none_that_were_trained_on(flat, stop_at):
    run, _, data = flat
    first = history(shutil.copytree(run, "first"))
    second = support.config(
        data=renamed_copy(data), weights="first", holdout=0.3, model_dir="second"
    )
    stop_at(2, second)
    shutil.rmtree("first")  # The resume has only its own folder to go by.
    assert trainer.train(second)["examples"] == 9
    assert history("second").validated.tolist() == first.validated.tolist()

    # The third run sees only new images, and must not forget the old ones.
    support.write_folders(Path("new"), support.examples(10, "test"))
    trainer.train(support.config(data="new", weights="second", model_dir="third"))
    shutil.copytree("new", "renamed", dirs_exist_ok=True)
    assert scores(weights="third", data="renamed")["examples"] == 9 + 3


def test_a_validation_folder_of_training_images_is_not_scored(flat, photos, stop_at):
    run, _, data = flat
    shutil.copytree(photos, "data")
    shutil.copytree(data, "data/val", dirs_exist_ok=True)
    config = support.config(data="data", weights=run)
    stop_at(2, config)
    assert trainer.train(config)["examples"] == 21 + 9


def test_copies_are_never_on_both_sides(flat):
    data = renamed_copy(flat[2], shutil.copytree(flat[2], "twice"))
    result = trainer.train(support.config(data=data))
    assert result["examples"] == 18 == scores(weights="run", data=data)["examples"]


def test_a_model_knows_its_images_before_and_after_prepare(flat):
    run, _, data = flat
    prepared.prepare(prepared.PrepareSettings(data=str(data), output="prepared", holdout=0.3))
    trainer.train(support.config(data="prepared"))
    assert scores(weights="run", data=data)["examples"] == 27
    assert scores(weights=run, data="prepared")["examples"] <= 9


def relabelled(photos, names, target="data"):
    for old, new in zip(support.CLASSES, names, strict=True):
        if new:
            shutil.copytree(photos / "val" / old, Path(target, new))
    return target


def with_classes(run, names, columns=slice(None)):
    """The run's model under other class names. `columns` may spread its outputs over more."""
    saved = checkpoint.Checkpoints(run / "checkpoints").latest(optimizer=False)
    for name, fill in (("model/head/dense/kernel", 0), ("model/head/dense/bias", -99)):
        wider = np.full((*saved.arrays[name].shape[:-1], len(names)), fill, np.float32)
        wider[..., columns] = saved.arrays[name]
        saved.arrays[name] = wider
    saved.metadata["classes"] = list(names)
    with open("model.npz", "wb") as file:
        checkpoint.dump(file, saved)
    return "model.npz"


def test_numbered_classes_in_another_order_are_refused(trained_run, photos, caplog):
    right, model = scores(weights=trained_run, data=photos), with_classes(trained_run, "012")
    assert (
        scores(weights=model, data=photos)["loss"] == right["loss"]
        and "matched by number" in caplog.text
    )
    data = relabelled(photos, ["c", "a", "b"])
    with pytest.raises(InputError, match=r"another order\. Pass --class_names"):
        scores(weights=model, data=data)
    Path("names.txt").write_text("c\r\n a\r\nb\r\n\r\n", "utf-8-sig")
    for names in ("c, a,b", "names.txt"):
        assert scores(weights=model, data=data, class_names=names)["top1"] == right["top1"]
    with pytest.raises(InputError, match="has 2 names"):
        scores(weights=model, data=data, class_names="a,b")


@pytest.mark.parametrize("numbered", ["folders", "WebDataset", "model"])
def test_a_subset_of_imagenets_classes_may_go_by_number(trained_run, photos, numbered):
    indices, synsets = [7, 65, 970], list(imagenet.words())
    right = scores(weights=trained_run, data=photos)["top1"]
    model = with_classes(
        trained_run, list(map(str, range(1000))) if numbered == "model" else synsets, indices
    )
    if numbered == "WebDataset":
        members = [
            member
            for stem, label, data in support.examples(7, "test")
            for member in (
                (f"{stem}.jpg", data),
                (f"{stem}.cls", b"%d" % indices[support.CLASSES.index(label)]),
            )
        ]
        support.write(Path("data/val-0.tar"), layouts.tar(members))
    else:
        relabelled(photos, [synsets[i] if numbered == "model" else str(i) for i in indices])
    assert scores(weights=model, data="data")["top1"] == right


def test_a_subset_that_was_numbered_anew_needs_its_names(trained_run, photos):
    synsets = list(imagenet.words())
    model, data = with_classes(trained_run, synsets, [7, 65, 970]), relabelled(photos, "012")
    with pytest.raises(InputError, match="--class_names"):
        scores(weights=model, data=data)
    names = ",".join(synsets[i] for i in (7, 65, 970))
    assert scores(weights=model, data=data, class_names=names)["top1"] > 0.7
