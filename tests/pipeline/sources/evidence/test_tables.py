"""Labels in tables, lists and JSON, and how they are weighed against the folders."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow.parquet
import pytest

from tests import support
from tests.collection import NAMES, Collection

FEW = (2, 2, 1)
NUMBERS = ("0", "1", "2")


@pytest.fixture
def d():
    return Collection()


def stem(path):
    return Path(path).stem


def workbook(path, *sheets):
    book = openpyxl.Workbook(write_only=True)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(path)


@pytest.mark.parametrize(
    "spell",
    [
        lambda path: path,
        os.path.basename,
        stem,
        lambda path: str(int(stem(path))),
        lambda path: "C:\\Users\\me\\" + path.replace("/", "\\").upper(),
        lambda path: "/mnt/old/" + os.path.basename(path),
        lambda path: f"https://example.org/{path.replace(' ', '%20')}?size=1",
        lambda path: path.replace(".jpg", ".dcm"),
    ],
)
def test_a_cell_finds_its_image_by_path_end_or_stem(d, spell):
    rows = d.add("north side/{n:03}.jpg", (3, 3, 2)) + d.add("south/1{n:02}.jpg", (3, 2, 2))
    d.text("meta/list.csv", "image,label", (f"{spell(path)},{name}" for path, name, _ in rows))
    d.check()


FORMATS = {
    "t.tsv": lambda d, rows: d.text("t.tsv", (f"{p}\t{c}" for p, c in rows)),
    "t.txt": lambda d, rows: d.text("t.txt", "# image class", (f"{p} {c}" for p, c in rows)),
    "t.jsonl": lambda d, rows: d.text(
        "t.jsonl", (json.dumps({"file_name": p, "label": c}) for p, c in rows)
    ),
    "records": lambda d, rows: d.text(
        "t.json", json.dumps([{"img": p, "class": c} for p, c in rows], indent=1)
    ),
    "mapping": lambda d, rows: d.text("t.json", json.dumps(dict(rows))),
    "by class": lambda d, rows: d.text(
        "t.json", json.dumps({x: [p for p, c in rows if c == x] for _, x in rows})
    ),
    "nested": lambda d, rows: d.text(
        "t.json",
        json.dumps(
            [{"data": {"image": p}, "results": [{"value": {"choices": [c]}}]} for p, c in rows]
        ),
    ),
    "t.xlsx": lambda d, rows: workbook(
        d.root / "t.xlsx",
        [["Notes"]],
        [["Trees"], [], [None, "Photo", "Kind"], *([None, *x] for x in rows)],
    ),
    "t.parquet": lambda d, rows: pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([{"path": p, "label": c} for p, c in rows]), d.root / "t.parquet"
    ),
    "sidecars": lambda d, rows: [
        d.text(p.replace(".jpg", ".json"), json.dumps({"label": c, "w": 3})) for p, c in rows
    ],
    "text sidecars": lambda d, rows: [d.text(p.replace(".jpg", ".txt"), c) for p, c in rows],
    "long sidecars": lambda d, rows: [
        d.text(p + ".json", json.dumps({"tree": c})) for p, c in rows
    ],
    **{
        encoding: lambda d, rows, encoding=encoding: d.text(
            "t.csv", "sep=;", "Bild;Art\r", (f"{p};{c}\r" for p, c in rows), encoding=encoding
        )
        for encoding in ("utf-8-sig", "utf-16", "cp1252")
    },
    "Unicode text": lambda d, rows: d.text(
        "t.txt", "Bild\tArt\r", (f"{p}\t{c}\r" for p, c in rows), encoding="utf-16"
    ),
}


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_same_labels(d, form):
    names = ("chêne", "pin noir", "érable")
    FORMATS[form](d, [row[:2] for row in d.add("day{half}/photo é{n}.jpg", names=names)])
    assert ("windows-1252" in d.check(classes=names).reading.layout) == (form == "cp1252")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("path,label\nnorth/0.jpg,elm\nsouth/1.jpg,\n", "line 3: the target is missing"),
        ('path,label\nnorth/0.jpg,"elm\nsouth/1.jpg,fir\nx.jpg,fir\n', "quote is never closed"),
        ("path,label\nnorth/0.jpg,elm,x\n", "more cells than columns"),
        ("path,label\nnorth/0.jpg,elm\n".encode("utf-16-le").decode(), "UTF-16"),
        ("path,kind,age\nnorth/0.jpg,elm,3\nsouth/1.jpg,elm,3\n", "--target_columns"),
        (
            "path,label\nnorth/0.jpg,elm\nsouth/1.jpg,fir\ngone.jpg,fir\n",
            "gone.jpg: the table lists it",
        ),
    ],
)
def test_a_table_that_cannot_be_used_never_falls_back_to_the_folders(d, content, cause):
    d.add("north/0.jpg", (1,))
    d.add("south/1.jpg", (1,))
    d.text("labels.csv", content)
    d.refusal(cause)


def test_a_damaged_workbook_is_named(d):
    d.add("{name}/{n}.jpg")
    d.text("labels.xlsx", "PK")
    d.refusal("labels.xlsx is not a readable workbook")


@pytest.mark.parametrize("other", ["Elm", "elm.", "\uff45\uff4c\uff4d", "elm\u3002"])
@pytest.mark.parametrize("tail", ["", "|fir"])
def test_one_class_typed_in_two_ways_is_refused(d, other, tail):
    rows = d.add("{n}.jpg")
    d.text("t.csv", "file,label", f"0.jpg,{other}{tail}", (f"{p},{c}" for p, c, _ in rows[1:]))
    d.refusal("differ only in case, in full stops or in the width")


def test_a_table_in_each_splits_folder_with_one_hot_columns(d):
    for split, counts in (("train", (6, 5, 4)), ("valid", FEW), ("test", (1, 1, 1))):
        rows = d.add(split + "/{n}.jpg", counts)
        marks = (f"{stem(p)}.jpg, {k == 2:d}, {k == 0:d}, {k == 1:d}" for p, _, k in rows)
        d.text(f"{split}/_classes.csv", "filename, oak, elm, fir", marks)
    assert d.check(15, 5, unused=3).classes == ("oak", "elm", "fir")


def test_a_table_in_each_class_folder_and_one_for_a_flat_test_split(d):
    header = "Filename;Width;Height;ClassId"
    rows = d.add("Final_Training/Images/0000{k}/{i}.jpg")
    for k in range(3):
        d.text(
            f"Final_Training/Images/0000{k}/GT-{k}.csv",
            header,
            (f"{stem(p)}.jpg;9;9;{k}" for p, _, own in rows if own == k),
        )
    d.text(
        "GT-final_test.csv",
        header,
        (f"{stem(p)}.jpg;9;9;{k}" for p, _, k in d.add("Final_Test/Images/{n}.jpg", FEW)),
    )
    d.check(15, 5, classes=("00000", "00001", "00002"))


def test_lists_give_a_flat_split_the_names_of_the_class_folders(d):
    d.text("train.txt", (f"{p[6:]} {2 - k}" for p, _, k in d.add("train/{name}/{i}.jpg")))
    d.text("val.txt", (f"{p[4:]} {2 - k}" for p, _, k in d.add("val/{n}.jpg", FEW)[::-1]))
    assert d.check(15, 5).validation.name(0) == "val/0.jpg"


@pytest.mark.parametrize("pattern", ["images/{name}/{n}.jpg", "images/{n}.jpg"])
def test_lists_join_on_their_first_column(d, pattern):
    rows = list(enumerate(d.add(pattern), 1))  # The ids are not the numbers in the names.
    d.text("images.txt", (f"{n} {p[7:]}" for n, (p, _, _) in rows))
    d.text("image_class_labels.txt", (f"{n} {k + 1}" for n, (_, _, k) in rows))
    d.text("train_test_split.txt", (f"{n} {n % 3 > 0:d}" for n, _ in rows))
    d.text("bounding_boxes.txt", (f"{n} {n % 3}.0 2.0 3.0 4.0" for n, _ in rows))
    d.text("classes.txt", (f"{k} {name}" for k, name in enumerate(NAMES, 1)))
    d.check(10, 5)


def test_tables_join_on_a_named_key(d):
    rows = d.add("scans/s{n}.jpg")
    d.text(
        "scans.csv",
        "file,patient_id,eye",
        (f"{p},P{k}{n % 2},left" for n, (p, _, k) in enumerate(rows)),
    )
    d.text(
        "patients.csv",
        "patient_id,age,diagnosis",
        (f"P{k}{n},7{n},{NAMES[k]}" for k in range(3) for n in (0, 1)),
    )
    assert len(set(d.check().groups)) == 6


def test_two_tables_join_on_the_image(d):
    rows = d.add("in/s{n}.jpg")
    d.text(
        "truth.csv",
        "image,elm,fir,oak",
        (f"{stem(p)},{k == 0:.1f},{k == 1:.1f},{k == 2:.1f}" for p, _, k in rows),
    )
    d.text(
        "about.csv",
        "image,age,lesion_id,sex",
        (f"{stem(p)},{n % 4},L{n // 2},f" for n, (p, _, _) in enumerate(rows)),
    )
    assert len(set(d.check().groups)) == 8


def test_images_and_annotations_in_one_json_file(d):
    for split, counts in (("train", (6, 5, 4)), ("val", FEW)):
        rows = list(enumerate(d.add(f"all/{split[0]}{{n}}.jpg", counts), 1))
        content = {
            "info": {},
            "categories": [{"id": k + 5, "name": name} for k, name in enumerate(NAMES)],
            "images": [{"id": n, "file_name": p, "width": 9} for n, (p, _, _) in rows],
            "annotations": [
                {"id": 16 - n, "image_id": n, "category_id": k + 5} for n, (_, _, k) in rows
            ],
        }
        d.text(f"{split}.json", json.dumps(content))
    d.check(15, 5)


def test_a_table_of_folders_labels_and_groups_their_images(d):
    d.add("x{k}{half}/{n}.jpg")
    d.text("list.csv", "id,label", (f"x{k}{half},{NAMES[k]}" for k in range(3) for half in (0, 1)))
    assert len(set(d.check().groups)) == 6


def test_bare_lists_give_the_splits(d):
    paths = [p[7:-4] for p, _, _ in d.add("images/{name}/{i}.jpg")]
    d.text("meta/trainval.txt", paths[3:])
    d.text("meta/train.txt", (x for x in paths[3:] if x not in paths[5::3]))
    d.text("meta/val.txt", paths[5::3])
    d.text("meta/test.txt", paths[:2])
    d.check(8, 4, unused=3)


def test_of_several_folds_one_is_asked_for(d):
    paths = [p for p, _, _ in d.add("images/{name}/{n}.jpg")]
    for fold in (1, 2):
        d.text(f"lists/val{fold}.txt", paths[fold::3])
        d.text(f"lists/train{fold}.txt", (x for x in paths if x not in paths[fold::3]))
    for fold, offer in enumerate(d.refusal("divide the images differently"), 1):
        validation = d.check(10, 5, **offer).validation
        assert {validation.name(n) for n in range(5)} == set(paths[fold::3])


def test_of_two_sets_of_labels_one_is_asked_for(d):
    rows = d.add("images/10{n}.jpg")
    for split, part in (("train", rows[::2]), ("test", rows[1::2])):
        d.text(f"images_kind_{split}.txt", (f"{stem(p)} {c}" for p, c, _ in part))
        d.text(
            f"images_leaf_{split}.txt",
            (f"{stem(p)} {'thin needle' if k == 1 else 'broad'}" for p, _, k in part),
        )
    kind, leaf = d.refusal("give different labels")
    d.check(8, 7, **kind)
    assert d.read(**leaf).classes == ("broad", "thin needle")
    d.check(8, 7, labels="images_kind_train.txt")


def test_a_table_that_contradicts_class_folders_is_asked_about(d):
    rows = d.add("train/{name}/{n}.jpg")
    d.text("labels.csv", "file,label", "0.jpg,oak", (f"{stem(p)}.jpg,{c}" for p, c, _ in rows[1:]))
    table, folders = d.refusal("give different labels")
    d.check(**folders)
    assert d.read(**table).train.targets[0] == 2


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("metadata.csv", "file,width,photographer", "{p},{n},N{half}"),
        ("metadata.csv", "file,text", "{p},tree number {n}"),
        ("metadata.csv", "file,noisy,species", "{p},{half},{c}"),
        ("results.csv", "epoch,loss", "{n},0.{n}"),
        ("guesses.csv", '"file","index","label","probability"', "{p},0,elm,0.5"),
        ("sample_submission.csv", "id,label", "{n},0"),
        ("README.txt", "Trees, as in elm/0.jpg", "and so on"),
    ],
)
def test_notes_beside_class_folders_change_nothing(d, name, header, row):
    rows = enumerate(d.add("{name}/{n}.jpg"))
    d.text(name, header, (row.format(p=p, c=c, n=n, half=n % 2) for n, (p, c, _) in rows))
    d.check()


def test_folders_that_are_sites_do_not_pass_for_the_labels(d):
    rows = d.add("north/{n}.jpg", (3, 3, 2)) + d.add("south/s{n}.jpg", (3, 2, 2))
    d.text("list.csv", "path,site,species", (f"{p},{p[:5]},{c}" for p, c, _ in rows))
    column, _ = d.refusal("has the columns site and species")
    d.check(**column)


def test_namesakes_are_told_apart_by_split_or_label(d):
    for split, counts in (("train", (6, 5, 4)), ("test", FEW)):
        d.text(
            f"{split}.csv",
            "id,label",
            (f"{stem(p)},{k}" for p, _, k in d.add(split + "/{n}.png", counts)),
        )
    d.check(15, 5, classes=NUMBERS)
    d.text("test.csv", "id", map(str, range(5)))
    shutil.rmtree(d.root / "test")
    d.check(classes=NUMBERS)


def test_namesakes_that_nothing_tells_apart_are_refused(d):
    rows = d.add("rgb/{n}.png")
    d.derive(rows, lambda x: x.replace("rgb", "depth"))
    d.text("labels.csv", "file,label", (f"{p[4:]},{c}" for p, c, _ in rows))
    (offer,) = d.refusal("several images .* are called '0.png'")
    d.check(data=d.root / "rgb", **offer)


def test_a_missing_file_does_not_take_its_namesakes_place(d):
    rows = d.add("batch{half}/{k}-{i}.jpg", (40, 40, 40))
    d.text("labels.csv", "file,label", "batch1/0-0.jpg,oak", (f"{p},{c}" for p, c, _ in rows))
    assert d.check(120).skipped["train"] == ["batch1/0-0.jpg"]


def test_many_unlisted_images_are_asked_about(d):
    rows = d.add("all/{n}.jpg")
    d.text("labels.csv", "file,label", (f"{p},{c}" for p, c, _ in rows[1:]))
    assert (
        d.check(14, unused=1).reading.unused[0].reason == "there is no label for it in labels.csv"
    )
    d.text("labels.csv", "file,label", (f"{p},{c}" for p, c, _ in rows[::2]))
    (offer,) = d.refusal("7 images .* have no label in labels.csv")
    d.check(8, unused=7, **offer)


def test_a_table_may_list_images_outside_its_folder(d):
    rows = d.add("photos/{n}.jpg")
    d.text("lists/a.csv", (f"../{p},{c}" for p, c, _ in rows))
    d.text("other/a.csv", (f"{d.root}/{p},{c}" for p, c, _ in rows))
    for data in ("lists", "lists/a.csv", "other"):
        d.check(data=d.root / data)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("is_inside", [True, False])
def test_a_table_may_lie_in_an_archive_or_beside_it(d, kind, is_inside):
    d.text("labels.csv", "id,label", (f"{stem(p)},{c}" for p, c, _ in d.add("train/a{n}.jpg")))
    shutil.make_archive("download/train", kind, d.root, "." if is_inside else "train")
    if not is_inside:
        shutil.copy(d.root / "labels.csv", "download")
    d.check(data="download")


def test_labels_in_a_bucket(d, bucket):
    rows = d.add("all/{n}.jpg")
    d.text("a.csv", "file,label", (f"{p},{c}" for p, c, _ in rows))
    d.text("b.csv", "file,label", (f"{p},x{k > 0}" for p, _, k in rows))
    support.upload(d.root)
    d.check(data="gs://bucket/data", labels="a.csv")
    d.check(data="gs://bucket/data/all", labels="gs://bucket/data/a.csv")


@pytest.mark.parametrize("seed", range(8))
def test_every_image_is_used_once_or_accounted_for(d, seed):
    random = np.random.default_rng(seed)
    folder = random.choice(["images", "part{half}", "x/y/day{half}", "{name}"])
    rows = d.add(folder + "/p{n}.jpg", random.integers(6, 12, 3))
    rows = [rows[n] for n in random.permutation(len(rows))]
    extra = len(d.add("test/t{n}.jpg", random.integers(0, 3, 3)))
    spell = random.choice([stem, os.path.basename, "/srv/{}".format])
    held = random.integers(1, 4)
    for name, part in (("train.csv", rows[held:]), ("val.csv", rows[:held])):
        d.text(name, "label,image", (f"{c},{spell(p)}" for p, c, _ in part))
    d.check(len(rows) - held, held, unused=extra)


def test_a_test_table_of_features_gives_no_labels(d):
    d.text(
        "train.csv", "image,sex,target", (f"{stem(p)},f,{k}" for p, _, k in d.add("all/a{n}.jpg"))
    )
    d.text("test.csv", "image,sex", (f"{stem(p)},m" for p, _, _ in d.add("all/b{n}.jpg", FEW)))
    d.check(classes=NUMBERS, unused=5)


def test_a_running_number_is_no_label(d):
    for split, pattern in (("train", "train/{name}/a{n}.jpg"), ("val", "val/b{n}.jpg")):
        rows = d.add(pattern)
        d.text(f"sets/{split}.txt", (f"{stem(p)} {n}" for n, (p, _, _) in enumerate(rows, 1)))
        d.text(
            f"{split}_solution.csv", "id,boxes", (f"{stem(p)},{c} 1 2 3 {k}" for p, c, k in rows)
        )
    d.check(15, 15)


def test_a_list_of_studies_outweighs_the_folders_above_them(d):
    rows = d.add("train/side{half}x/p{n}/study1/image.png")
    d.text("train_studies.csv", (f"old/{os.path.dirname(p)}/,{k}" for p, _, k in rows))
    d.check(classes=NUMBERS)


def test_labels_whose_names_match_no_image_are_not_passed_over(d):
    rows = d.add("side{half}x/s{n}_left.jpg")
    d.text("labels.csv", "id,label", (f"s{n},{c}" for n, (_, c, _) in enumerate(rows)))
    (offer,) = d.refusal("No column of .*labels.csv names .* like side0x/s0_left.jpg")
    assert d.read(**offer).classes == ("side0x", "side1x")


def test_a_file_for_each_image_may_lie_in_another_folder(d):
    rows = d.add("images/s{n}.jpg", (10, 10, 10))
    for path, _, k in rows:
        d.text(f"labels/{stem(path)}.txt", f"{k} 0.5 0.5 0.1 0.1")
    d.refusal(r"Labels in \.txt files like these are not read")
    for path, name, _ in rows:
        d.text(f"about/{stem(path)}.jpg.json", json.dumps({"class": name}))
    d.check(30)


def test_a_broken_table_gives_way_only_to_a_flag(d):
    rows = d.add("{name}/{n}.jpg")
    d.text("runs/metrics.jsonl", '{"step": 1}', '{"step": 2, "lo')
    d.check()
    d.text("old.csv", "file,label", "0.jpg,elm,oak")
    (offer,) = d.refusal("old.csv, line 2: more cells")
    d.check(**offer)
    d.text("new.csv", (f"{p},{c}" for p, c, _ in rows))
    d.check(labels="new.csv")


def test_tars_account_for_missing_images_and_an_unlabelled_test_split(d):
    rows = d.add("train/a{n}.jpg")
    d.add("test/b{n}.jpg", FEW)
    for split in ("train", "test"):
        shutil.make_archive(d.root / "tars" / split, "tar", d.root / split)
    d.text("tars/labels.csv", "id,label", (f"{stem(p)},{c}" for p, c, _ in rows))
    d.check(unused=5, data=d.root / "tars")
    d.text("tars/labels.csv", "id,label", "a99,elm", (f"{stem(p)},{c}" for p, c, _ in rows))
    d.refusal("a99: the table lists it", data=d.root / "tars")
