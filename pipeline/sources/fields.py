"""Labels and groups in the typed fields of records: TFRecords, Parquet and WebDataset."""

from collections.abc import Iterable, Mapping, Sequence

from pipeline.index.dataset import Dataset
from pipeline.sources import cells, labels, words
from pipeline.sources.listing import Label, Listing

Field = tuple  # A record's texts, whole numbers or floats.


def group_field(names: Iterable[str], asked: str) -> str:
    """The one that `--group_by` names, or else one such as `patient_id`, or ""."""
    for name in names:
        own = words.key(name.rpartition("/")[2])
        is_plain = words.is_group_name(own) and own not in words.GROUPS - {"patient"}
        if words.key(asked) in (own, words.key(name)) if asked else is_plain:
            return name
    return ""


def join(
    root: str, listings: Mapping[str, Listing], task: str, classes: Sequence[str] = ()
) -> Dataset:
    """For listings whose labels are `Field`s. `classes` are those that the data declares."""
    if list(listings["validation"].labels) in ([(-1,)], [()]):  # A test split without labels.
        listings = {**listings, "validation": Listing()}
    found = list(dict.fromkeys(x for listing in listings.values() for x in listing.spellings()))
    is_text = any(isinstance(item, str) for field in found for item in field)
    meaning = (
        _of_texts(found, task, root) if is_text else cells.of_numbers(found, task, root, classes)
    )
    renamed = {split: listing.rename(meaning) for split, listing in listings.items()}
    is_values = any(
        isinstance(x, tuple) and x and isinstance(x[0], float) for x in meaning.values()
    )
    if is_text or is_values:
        return labels.join(root, renamed)
    return labels.join_numbered(root, renamed, classes)


def _of_texts(found: list[Field], task: str, where: str) -> dict[Field, Label]:
    joined = {field: "|".join(map(str, field)) for field in found}
    is_list = any(len(field) != 1 for field in found)
    if is_list and task == "classification":
        raise cells.not_one_class(where)
    texts = list(set(joined.values()))
    meaning = cells.as_tags(texts, "", where, "multilabel" if is_list else task, are_whole=is_list)
    if meaning is None and task == "regression":
        meaning = cells.interpret(texts, "", where, task)
    elif meaning is None:
        cells.check_names(texts, where)
    return {field: (meaning or {}).get(text, text) for field, text in joined.items()}
