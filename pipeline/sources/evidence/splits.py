"""Each image's split and group, from the tables, the lists and the folders."""

import collections

import numpy as np

from pipeline.errors import InputError
from pipeline.runtime.text import flag, some
from pipeline.sources.evidence import columns
from pipeline.sources.evidence.folders import Folders
from pipeline.sources.evidence.inventory import texts
from pipeline.sources.evidence.sheets import Sheet
from pipeline.sources.evidence.targets import Rows
from pipeline.sources.evidence.votes import Vote
from pipeline.sources.tree import TEST_SPLIT, Tree


def of_images(
    sheets: list[Sheet], named: list[Sheet], votes: list[Vote], folders: Folders, tree: Tree
) -> tuple[np.ndarray, str]:
    """Each image's split or "", and the tables that say so. `named` are those of `--labels`."""
    found, voters = folders.splits.copy(), {id(x) for vote in votes for x in vote.sheet.tables}
    sheets = [x for x in named if x.splits.any()] or sheets
    if not named and set(found[folders.classes != ""]) > {"train"}:
        sheets = [
            x for x in sheets if id(x.tables[0]) in voters and not folders.classes[x.found].any()
        ]
    families = collections.defaultdict(list)
    for sheet in sheets:
        if sheet.splits.any():
            families[sheet.family].append(sheet)
    told = [_of_family(family, voters, len(found), tree.wants_test) for family in families.values()]
    _refuse_folds([family[0] for family in families.values()], told, tree)
    listed = texts(len(found))
    for own in told:
        is_new = (own != "") & ((listed == "") | ((listed == "train") & (own == "validation")))
        listed[is_new] = own[is_new]
    # A table of training labels that also has those of a `val` folder does not move them.
    is_moved = (listed != "") & ~((listed == "train") & (found == "validation"))
    adds_splits = (listed[is_moved] != found[is_moved]).any() and set(listed) - {"", "train"}
    found[is_moved] = listed[is_moved]
    files = [str(table) for family in families.values() for x in family for table in x.tables]
    return found, some(files) if adds_splits else ""


def divide(rows: Rows, of_image: np.ndarray, reasons: np.ndarray, tree: Tree) -> tuple[Rows, Rows]:
    """The rows to train on and to score. It notes in `reasons` why any others are left out."""
    of_row = np.where(rows.images >= 0, of_image[rows.images], rows.splits)
    keep = (rows.splits == "") | (rows.splits == of_row)  # An image of two splits stays in one.
    present = set(of_row[keep])
    train = next(split for split in ("train", "", "validation", "test") if split in present)
    if train != "train" and "train" in set(rows.splits):
        raise InputError(f"Every training image in {tree.root} is listed for validation too.")
    scored = "test" if tree.wants_test or "validation" not in present else "validation"
    is_train = keep & ((of_row == train) | ((of_row == "") & (rows.images < 0)))
    is_scored = keep & (of_row == scored) & (scored != train or tree.wants_test)
    for of_rows, reason in (
        (keep, "it is in no split"),
        (of_row == "test", TEST_SPLIT),
        (of_row == "validation", "it is the validation split"),
        (is_train | is_scored, ""),
    ):
        reasons[rows.images[of_rows & (rows.images >= 0)]] = reason
    return rows.take(is_train), rows.take(is_scored)


def _of_family(sheets: list[Sheet], voters: set[int], images: int, wants_test: bool) -> np.ndarray:
    """An image that is listed for two splits is held out, unless only a bare test list has it."""
    found = texts(images)
    order = ("train", "validation", "test") if wants_test else ("train", "test", "validation")
    for split in order:
        for sheet in sheets:
            own = sheet.images[(sheet.splits == split) & (sheet.images >= 0)]
            is_bare = split == "test" and voters and id(sheet.tables[0]) not in voters
            found[own[found[own] == ""] if is_bare else own] = split
    return found


def _refuse_folds(sheets: list[Sheet], told: list[np.ndarray], tree: Tree) -> None:
    whole = [(x, own) for x, own in zip(sheets, told, strict=True) if len(set(own) - {""}) > 1]
    for sheet, own in whole[1:]:
        first, theirs = whole[0]
        if ((own != "") & (theirs != "") & ((own == "train") != (theirs == "train"))).any():
            a, b = (x.tables[0].file for x in (first, sheet))
            raise InputError(
                f"{a} and {b} in {tree.root} divide the images differently. Pass "
                f"{flag('labels', tree.path(a))} or {flag('labels', tree.path(b))}, and the lists "
                "of the other splits that are named like it are read too."
            )


def groups(
    sheets: list[Sheet], votes: list[Vote], folders: Folders, asked: str
) -> tuple[np.ndarray, str]:
    """Each image's group or "", and what the groups go by. `asked` is `--group_by`."""
    found, source = texts(len(folders.groups)), ""
    learned = {name for vote in votes for name in vote.targets}
    for sheet in sorted(sheets, key=len, reverse=True):
        name = columns.group_column(
            {k: x for k, x in sheet.cells.items() if k not in learned}, asked
        )
        if name and source in ("", f"the column {name}"):
            column, source = sheet.cells[name], f"the column {name}"
        elif sheet.folders is not None and not (asked or source):
            column, source = sheet.folders, "their folders"
        else:
            continue
        found[sheet.found] = column[sheet.images >= 0]
    if not (source or asked) and folders.groups.any():
        return folders.groups, "their folders"
    return found, source
