from pathlib import Path

import pytest

from pipeline.errors import InputError
from pipeline.sources import datasets
from pipeline.sources.settings import DataSettings
from tests import support


def read(text, encoding="utf-8", **settings):
    for name, (_, _, image) in zip(("a", "b é", "c"), support.examples(1), strict=True):
        support.write(Path(f"d/img/{name}.jpg"), image)
    Path("d/t.csv").write_bytes(text.replace("ROOT", str(Path.cwd())).encode(encoding))
    dataset = datasets.read(DataSettings(data="d/t.csv", **settings))
    targets = [[t.tolist() for t in split.targets] for split in dataset.splits.values()]
    return dataset.classes, *targets


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nimg/a.jpg,dog\nimg/b é.jpg,cat\nimg/c.jpg,dog\n",
        "img/a.jpg,dog\nimg/b é.jpg,cat\nimg/c.jpg,dog",
        '\ufeffsep=;\r\n"Label";"File"\r\n'
        "dog;img\\a.jpg\r\ncat;img\\b é.jpg\r\ndog;img\\c.jpg\r\n;\r\n",
        "My photos,,\n\n,image , Class Name\n0, a ,dog \n\n1,b é,cat\n2,c,dog\nExported today,,\n",
        "file\tanimal\rROOT/d/img/a.jpg\tdog\r./img/b é.jpg\tcat\rimg/c.jpg\tdog\r",
        "file,age,label\n-,years,-\na,3,dog\0\nb é,4,cat\nc,5,dog\n",
        "file,width,label\na.jpg,3,dog\nb é.jpg,4,cat\nfile,width,label\nc.jpg,5,dog\n",
    ],
)
def test_tables_as_people_save_them(text):
    assert read(text) == (("cat", "dog"), [1, 0, 1], [])


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("f;price\na;1.234,5\nb é;-2,5\nc;3\nTotal;1.235", {}, ((), [[1234.5], [-2.5], [3]], [])),
        ('f,price\na,"1,234.5"\nb é,1e3\nc,.5', {}, ((), [[1234.5], [1000], [0.5]], [])),
        ("f,age\na,31\nb é,4\nc,50", {"task": "regression"}, ((), [[31], [4], [50]], [])),
        ("f,label\na,10\nb é,9.0\nc,10", {}, (("9", "10"), [1, 0, 1], [])),
        ("f,x,y\ngone,1,0\na,1.00e+00,0\nc,0,1.0", {}, (("x", "y"), [0, 1], [])),
        ("f,digit\na,1\nb é,2\nc,1", {}, (("1", "2"), [0, 1, 0], [])),
        ("f,x,y\na,1,2\nb é,3,4", {"target_columns": ("y", "x")}, ((), [[2, 1], [4, 3]], [])),
        (
            "f,label,split\na,x,Train\nb é,y,train\nc,y,valid\nd,,test",
            {},
            (("x", "y"), [0, 1], [1]),
        ),
        ("f,label,is_valid\na,x,False\nb é,y,False\nc,x,True", {}, (("x", "y"), [0, 1], [0])),
    ],
)
def test_targets_and_splits(text, settings, expected):
    assert read(text, **settings) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("f,label\na,dog\nc,", "line 3: the target is missing"),
        ("f,label\na,\nc,", "line 2: the target is missing"),
        ("f,label\na,dog\nc.jpg", "line 3: the target is missing"),
        ("f,size\na,1.5\nc,#N/A", "line 3: the target is missing"),
        ("f,size\na,1,5\nc,2,5", "line 2: more cells than columns"),
        ("f,label\na,dog\na,cat", "listed as both 'dog' and 'cat'"),
        ("f,label\na,dog\nc,Dog", "differ only in case"),
        ("f,age\na,31\nc,4", "--task=classification or --task=regression"),
        ("f;size\na;1,234\nc;5,678", "decimals or thousands"),
        ("f;size\na;1,5\nc;2.5", "not written like the others"),
        ("f,size\na,1.5 kg\nc,2.5 kg", "number with a unit"),
        ("f,x,y\na,1,2", "--target_columns"),
        ("f,label\nabsent.jpg,dog", "names image files that exist"),
        ('f,label\na,"dog\nb é,cat\nc,dog\n', "quote is never closed"),
    ],
)
def test_unclear_tables_are_refused_with_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_give_the_same_names(encoding):
    assert read("f,label\nb é,bête\na,dog", encoding) == (("bête", "dog"), [0, 1], [])


def test_a_list_of_bare_names_does_not_hide_class_folders():
    root = support.write_folders(Path("d"), support.examples(2))
    (root / "list.csv").write_text("".join(f"{n}.jpg,{c}\n" for n, c, _ in support.examples(2)))
    dataset = datasets.read(DataSettings(data="d"))
    assert (dataset.classes, len(dataset.train)) == (support.CLASSES, 6)
