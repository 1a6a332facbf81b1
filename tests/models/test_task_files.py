"""The files of prompts and of tag thresholds, as people save them."""

import pytest

from dfbnet.engines import DfbnetError
from dfbnet.models.loaders.task_files import as_classes, read_prompts, read_tag_thresholds

LABELS = ("sea", "route 66", "Café, bar")


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "file.txt").write_bytes(text.encode(encoding))
        return tmp_path / "file.txt"

    return save


@pytest.mark.parametrize(
    "text",
    [
        "0.3\n1\n.05",
        "threshold\r\n0,3\r\n1\r\n0,05\r\n\r\n",
        'tag,threshold\n"café, bar",0.05\nSEA,0.3\nroute 66,1.0\n',
        "\ufeffsea;0,3\nroute\u00a066;1\nCafe\u0301, bar;0,05",
        "sea\t0.3\t\nroute 66\t1\nCafé, bar\t5e-2",
        '{"route 66": 1, "sea": 0.3, "Café, bar": 0.05}',
        'tag,threshold,\n,,\nsea,0.3,\nroute 66,1,\n"Café, bar",0.05,',
        "[0.3, 1, 0.05]",
        ',0\nsea,0.3\nroute 66,1\n"Café, bar",0.05',
    ],
)
def test_tag_thresholds(saved, text):
    assert read_tag_thresholds(saved(text), LABELS) == (0.3, 1, 0.05)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "0 thresholds for 3 tags"),
        ("0.3\n0.4", "2 thresholds for 3 tags"),
        ("sea,0.3\nroute 66,0.2", "0 thresholds for 'Café, bar'"),
        ('{"sea": 0.3, "sea": 0.2}', "2 thresholds for 'sea'"),
        ("see,0.3", "tag 'see' matches no label.*sea"),
        ("sea,30\nroute 66,1", "threshold of 'sea' is 30"),
        ('{"sea": "high"}', "threshold of 'sea' is 'high'"),
        ("sea\nroute 66,1", "0 thresholds for 'sea'"),
        ("route 66,1\nsea,", "no threshold in 'sea'"),
        ("sea: 0.3\nroute 66 = 1", "no threshold in 'route 66 = 1'"),
        ("sea,0,3\nroute 66,1", "3 columns in the row of 'sea'"),
        ('{"sea": 0.3', "not valid JSON"),
    ],
)
def test_bad_tag_thresholds(saved, text, problem):
    with pytest.raises(DfbnetError, match=problem):
        read_tag_thresholds(saved(text), LABELS)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        (
            '\ufeffLabel\tPrompt\ncat\t"A cat, asleep."\t\r\n\r\ndog\t A\u00a0dog \r\n',
            ("cat", "dog"),
        ),
        ("A cat, asleep.\nA dog", ("A cat, asleep.", "A dog")),
        ("prompt\nA cat, asleep.\nA dog", ("A cat, asleep.", "A dog")),
    ],
)
def test_a_prompt_is_its_own_label_unless_one_comes_first(saved, text, labels):
    assert read_prompts(saved(text)) == (labels, ("A cat, asleep.", "A dog"))


@pytest.mark.parametrize(
    "header",
    ["text", "class\ttext", "label,prompt", "# all mine", "Sätze", "Class name\tCLIP prompt"],
)
def test_what_may_be_a_header_is_no_class(saved, header):
    with pytest.raises(DfbnetError, match="may be a header or a class"):
        read_prompts(saved(f"{header}\na cat\na dog"))
    assert read_prompts(saved("prompt\ntext\nphoto"))[0] == ("text", "photo")


@pytest.mark.parametrize("row", ["{0},a photo of a {0}", "{0};a {0}", "a photo of a {0}\t{0}"])
def test_other_columns_are_no_prompts(saved, row):
    with pytest.raises(DfbnetError, match="is ambiguous"):
        read_prompts(saved("\n".join(map(row.format, ("cat", "dog")))))


def test_quotes_and_tabs_that_are_no_syntax(saved):
    prompts = read_prompts(saved('stop\t\t"stop" sign\nstreet\tan empty street'))
    assert prompts == (("stop", "street"), ('"stop" sign', "an empty street"))


def test_bad_prompts(saved, tmp_path):
    with pytest.raises(DfbnetError, match="takes a text file"):
        read_prompts(tmp_path / "prompts.csv")
    with pytest.raises(DfbnetError, match=r"the row \['b', 'c', 'd'\]"):
        read_prompts(saved("a\nb\tc\td"))
    with pytest.raises(DfbnetError, match=r"the row \['dog a dog'"):
        read_prompts(saved("cat\ta cat\ndog a dog"))
    with pytest.raises(DfbnetError, match="not UTF-8"):
        read_prompts(saved("a cat\na dog", "utf-16"))
    for prompts, problem in ((["a cat"], "at least two"), (["a", "b", "a"], "'a' twice")):
        with pytest.raises(DfbnetError, match=problem):
            as_classes(prompts, prompts)
    with pytest.raises(DfbnetError, match="at least two classes, and has 1"):
        as_classes(["cat", "cat"], ["a cat", "a kitten"])
