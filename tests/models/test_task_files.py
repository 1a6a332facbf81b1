"""The files of prompts and of tag thresholds, as people save them."""

import pytest

from dfbnet.engines import DfbnetError
from dfbnet.models.sources.task_files import check_prompts, read_prompts, read_tag_thresholds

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
        "sea: 0.3\nroute 66 = 1\nCafé, bar 0.05",
        '{"route 66": 1, "sea": 0.3, "Café, bar": 0.05}',
        "tag,threshold,\n,,\nsea,0.3,\nroute 66,1,\nCafé, bar,0.05,",
        "[0.3, 1, 0.05]",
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
        ("route 66,1\nsea,", "no threshold in the line 'sea'"),
        ('{"sea": 0.3', "not valid JSON"),
    ],
)
def test_bad_tag_thresholds(saved, text, problem):
    with pytest.raises(DfbnetError, match=problem):
        read_tag_thresholds(saved(text), LABELS)


def test_a_prompt_is_its_own_label_unless_one_comes_first(saved, caplog):
    text = '\ufeffLabel\tPrompt\ncat\t"A photo: a cat, asleep."\t\r\n\r\n  A\u00a0dog \r\n'
    assert read_prompts(saved(text)) == (("cat", "A dog"), ("A photo: a cat, asleep.", "A dog"))
    assert "'A dog' has no label" in caplog.text


def test_bad_prompts(saved, tmp_path):
    with pytest.raises(DfbnetError, match="takes a text file"):
        read_prompts(tmp_path / "prompts.csv")
    with pytest.raises(DfbnetError, match=r"line 2 .* 3 columns"):
        read_prompts(saved("a\nb\tc\td"))
    with pytest.raises(DfbnetError, match="not UTF-8"):
        read_prompts(saved("a cat\na dog", "utf-16"))
    for prompts, problem in ((["a cat"], "at least two"), (["a", "b", "a"], "'a' twice")):
        with pytest.raises(DfbnetError, match=problem):
            check_prompts(prompts)
