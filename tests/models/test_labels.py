"""Class names: ImageNet's, and files in the forms that people keep them."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from dfbnet.engines import DfbnetError
from dfbnet.engines.images.folders import match_labels
from dfbnet.models.loaders.label_files import read_labels
from dfbnet.models.loaders.labels import choose_labels
from dfbnet.models.loaders.pretrained import Pretrained

MODEL = Pretrained("model", None, None)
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
        *("\n".join(f"{i}{mark}{name}" for i, name in PAIRS) for mark in (": ", ":", ";", "\t")),
        "id,name\n" + "\n".join(f'{index},"{name}"' for index, name in PAIRS),
        "\n".join(f'{index + 1},"{name}"' for index, name in PAIRS),
        "\n".join(f'"{name}",{index}' for index, name in PAIRS),
        "count;name;id\n" + "\n".join(f"{11 - index};{name};{index}" for index, name in PAIRS),
        "tag_id,name,count\n"
        + "\n".join(f'9{n},"{name}",{50 - n}' for n, name in enumerate(NAMES)),
        "\n".join(f"{index}: '{name}'," for index, name in PAIRS),
        "\n".join(NAMES),
        "\n".join(f'"{name}"' for name in NAMES),
        "names:\n" + "\n".join(f"  {index}: {name}" for index, name in PAIRS),
        ",0\n" + "\n".join(f'{index},"{name}"' for index, name in enumerate(NAMES)),
        "category_id,name,group\n" + "\n".join(f'{index},"{name}",x' for index, name in PAIRS),
        ",name,id\n" + "\n".join(f'{n},"{name}",{i}' for n, (i, name) in enumerate(PAIRS)),
        "label\n" + "\n".join(f'"{name}",' for name in NAMES),
    ],
)
def test_every_form_gives_the_labels_in_the_order_of_their_ids(text, tmp_path):
    (tmp_path / "labels").write_text(text)
    assert read_labels(tmp_path / "labels", len(NAMES)) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ("0", "1", "10"),
        ("30 km/h", "50 km/h"),
        ("[unknown]", "cat"),
        ("001.Auk", "002.Tern"),
        ("1,000 yen", "5,000 yen"),
        ("16:9", "4:3"),
        ("Audi A4, 2012", "BMW M3, 2012"),
        ("class 1", "class 0"),
        ("a1;birds;;owl", "b2;mammals;;fox"),
        ('12" pizza', '"Weird" hat'),
    ],
)
def test_names_that_only_look_like_something_else_stay_names(names, tmp_path):
    (tmp_path / "labels").write_text("\n".join(names))
    assert read_labels(tmp_path / "labels", len(names)) == names


def test_a_name_for_two_classes_is_kept_and_explained(tmp_path, caplog):
    (tmp_path / "labels").write_text('{"crane": 0, "cat": 1, "crane": 2}')
    assert choose_labels(3, tmp_path / "labels", MODEL).names == ("crane", "cat", "crane")
    assert "'crane' for the classes 0 and 2" in caplog.text


def test_imagenet_has_readable_labels_and_wordnet_folders():
    labels, aliases, _ = choose_labels(1000, Path("imagenet"), MODEL)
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
        *(
            (text, "is ambiguous")
            for text in (
                b"1 star\n2 stars",
                b"0 fingers\n1 finger",
                b"2. Liga\n1. Liga",
                b"1,000 yen\n2,000 yen",
                b"1:1\n2:3",
                b'{"0": 1, "1": 2}',
            )
        ),
        (b"0,cat,checked\n1,dog,", "3 columns.*header"),
        (b"0,tench, Tinca tinca\n1,cat", "3 columns.*header"),
        (b"n01\tcat\nn02\tdog", "2 columns.*header"),
        (b"cat,0.5\ndog,0.3", "2 columns.*header"),
        (b"cat: 1\ndog: 0", "is ambiguous"),
        (b"name,rank,group\ncat,2,x\ndog,1,x", "is ambiguous"),
        (b"label,species,count\n0,cat,5\n1,dog,7", "3 columns.*header"),
        (b"id,name\n0,tench, Tinca\n1,cat", "3 columns.*header"),
        (b"cat,7\ndog,9", "none has the id 1"),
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


def test_a_thousand_classes_are_not_taken_for_imagenets():
    for model, likeliest in ((MODEL, "imagenet"), (replace(MODEL, is_fine_tuned=True), "numbers")):
        (question,) = choose_labels(1000, None, model).questions
        assert question.likeliest == {"labels": likeliest}
    assert choose_labels(1000, Path("numbers"), MODEL) == (tuple(map(str, range(1000))), (), ())


def test_too_few_published_labels_are_asked_about():
    (question,) = choose_labels(3, None, replace(MODEL, labels=("cat", "dog"))).questions
    assert "3 classes, but names 2" in question.text
