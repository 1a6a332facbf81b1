"""Class names: ImageNet's, and files in the forms that people keep them."""

import json

import pytest

from dfbnet.engines import DfbnetError
from dfbnet.engines.images.folders import match_labels
from dfbnet.models.sources.label_files import read_labels
from dfbnet.models.sources.labels import choose_labels

NAMES = tuple(f"kind {chr(97 + index)}, or so" for index in range(12))
# As `sort` leaves them: 0, 1, 10, 11, 2.
PAIRS = sorted(enumerate(NAMES), key=lambda pair: str(pair[0]))


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(NAMES),
        json.dumps(dict(PAIRS), indent=1),
        json.dumps({name: index for index, name in PAIRS}),
        json.dumps({"model_type": "vit", "id2label": dict(PAIRS)}),
        json.dumps({index: [f"n{index}", name] for index, name in PAIRS}),
        repr(dict(PAIRS)).replace("', ", "',\n "),
        *("\n".join(f"{i}{mark}{name}" for i, name in PAIRS) for mark in (": ", ",", " ", "\t")),
        "id,name\n" + "\n".join(f'{index},"{name}"' for index, name in PAIRS),
        "\n".join(f"{index + 1}. {name}" for index, name in PAIRS),
    ],
)
def test_every_form_gives_the_labels_in_the_order_of_their_ids(text, tmp_path):
    (tmp_path / "labels").write_text(text)
    assert read_labels(tmp_path / "labels", len(NAMES)) == NAMES


@pytest.mark.parametrize(
    "names",
    [("0", "1", "10"), ("30 km/h", "50 km/h"), ("[unknown]", "cat"), ("001.Auk", "002.Tern")],
)
def test_names_that_only_look_like_something_else_stay_names(names, tmp_path):
    (tmp_path / "labels").write_text("\n".join(names))
    assert read_labels(tmp_path / "labels", len(names)) == names


def test_a_name_for_two_classes_is_kept_and_explained(tmp_path, caplog):
    (tmp_path / "labels").write_text('{"crane": 0, "cat": 1, "crane": 2}')
    assert choose_labels(3, tmp_path / "labels", ())[0] == ("crane", "cat", "crane")
    assert "'crane' for the classes 0 and 2" in caplog.text


def test_imagenet_has_readable_labels_and_wordnet_folders():
    labels, aliases = choose_labels(1000, None, ())
    assert len(set(labels)) == 1000
    assert labels[:2] == ("tench", "goldfish")
    assert match_labels(["n03888257", "N01440764", "Golf Ball"], labels, aliases) == [701, 0, 574]


@pytest.mark.parametrize(
    "content",
    [b"cat\ncaf\xc3\xa9\xc2\xa0au lait", b"\xef\xbb\xbfcat \r\ncaf\xc3\xa9 au lait\r\n\r\n"],
)
def test_labels_as_people_save_them(content, tmp_path):
    (tmp_path / "labels.txt").write_bytes(content)
    assert read_labels(tmp_path / "labels.txt", 2) == ("cat", "café au lait")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"0: a\n2: b", "none has the id 1"),
        (b"1 star\n2 stars", "ids or part of the names"),
        (b'["a", "b"', "neither JSON"),
        (b'{"a": "b", "c": "d"}', "neither from ids"),
        (b"{'a', 'b'}", "no order"),
        (b"", "has 0 labels"),
        (b"a\nb\nc", "has 3 labels"),
        (b"a\ncaf\xe9", "UTF-8"),
        ("a\nb".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_labels_that_cannot_be_trusted(content, message, tmp_path):
    (tmp_path / "labels.txt").write_bytes(content)
    with pytest.raises(DfbnetError, match=message):
        read_labels(tmp_path / "labels.txt", 2)
