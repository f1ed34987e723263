"""Template files are read as people save them, and their expressions are filled in safely."""

import codecs

import pytest

from cotenant.common.errors import InputError
from cotenant.common.input_files import parse_mapping, read_limited
from cotenant.common.paths import bundled_dir
from cotenant.config.catalogue import Catalogue
from cotenant.config.expressions import fill
from cotenant.config.templates import Mode, Suite

CLEAN = "trials: 2\nconcurrency: [2, 4]\n"


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        f"\r\n# caf\xe9\r\n{CLEAN}\r\n".encode(),
        b'{\n\t"trials": 2,\n\t"concurrency": [2, 4]\n}',
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(content):
    assert parse_mapping(content, "f") == {"trials": 2, "concurrency": [2, 4]}


def alias_bomb():
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "\n".join(["l0: &l0 x", *levels])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trials: 2\ntrials: 3\n", "f, line 2: the key 'trials' is given twice"),
        ("a: [1,\nb: 2", "f, line 2"),
        ("# nothing\n", "the file is empty"),
        ("a: !!bool x", "not YAML"),
        ("- 1\n", "expected lines of 'key: value'"),
        ("a: !!python/name:os.system", "f, line 1"),
        ("a: 1\0", "not YAML"),
        pytest.param(alias_bomb(), "past the limit", id="aliases"),
        pytest.param("[" * 5000, "past the limit", id="nesting"),
    ],
)
def test_a_bad_file_gets_a_message(text, message):
    with pytest.raises(InputError, match=message):
        parse_mapping(text.encode(), "f")


def test_a_huge_file_is_refused(tmp_path):
    (tmp_path / "big").write_bytes(b"#" * (2**20 + 1))
    with pytest.raises(InputError, match="limit of 1 MiB"):
        read_limited(tmp_path / "big")


def test_a_users_file_adds_or_replaces_a_template(own_templates):
    own_templates("suites/Mine.YML", f"description: d\nduration_s: 5\n{CLEAN}")
    own_templates("suites/quick.yaml", f"Description: d\nduration-s: 7\n{CLEAN}")
    catalogue = Catalogue()
    assert (catalogue.get(Suite, "mine").duration_s, catalogue.get(Suite, "quick").duration_s) == (
        5,
        7,
    )


def test_a_broken_template_names_its_file_and_hides_no_other(own_templates):
    own_templates("modes/mine.yaml", "description: d\nevidense: []\n")
    catalogue = Catalogue()
    with pytest.raises(
        InputError, match=r"mine\.yaml: unknown key 'evidense'; the nearest is 'evidence'"
    ):
        catalogue.get(Mode, "mine")
    assert {mode.name for mode in catalogue.readable(Mode)} == set(catalogue.names(Mode)) - {"mine"}


def test_a_lone_expression_keeps_its_type_and_none_drops_it():
    template = {
        "a": "{{ n }}",
        "b": "{{ n }}m",
        "c": "{{ none }}",
        "d": ["{{ none }}", "{{ n }}{{ n }}"],
    }
    assert fill(template, {"n": 2}, "t") == {"a": 2, "b": "2m", "d": ["22"]}


def test_what_an_expression_yields_is_not_evaluated_again():
    text = "{{ 7 * 7 }}\nprivileged: true"
    assert fill({"a": "{{ text }}"}, {"text": text}, "t") == {"a": text}


@pytest.mark.parametrize(
    "template",
    [
        "{{ nothing }}",
        "a {{ nothing }}",
        "{{ 1 / 0 }}",
        "{{ [nothing] }}",
        "{{ range }}",
        "{{ ''.__class__ }}",
    ],
)
def test_a_bad_expression_names_its_template(template):
    with pytest.raises(InputError, match="mode m: cannot fill in"):
        fill(template, {}, "mode m")


def test_numbers_are_never_read_as_octal_or_base_60():
    assert parse_mapping(b"a: [010, 1:1, 0, 0.5, 10]", "f") == {"a": ["010", "1:1", 0, 0.5, 10]}


def test_a_mistyped_template_folder_is_not_passed_over(monkeypatch, tmp_path):
    monkeypatch.setenv("COTENANT_TEMPLATES", str(tmp_path / "absent"))
    with pytest.raises(InputError, match="absent, which does not exist"):
        Catalogue()


def test_the_fast_reader_of_bundled_files_agrees_with_the_usual_one():
    files = [path.read_bytes() for path in (bundled_dir() / "include/templates").rglob("*.yaml")]
    assert len(files) > 30
    for content in [*files, b"split: 3:1\nid: 010"]:
        assert parse_mapping(content, "", is_bundled=True) == parse_mapping(content, "")
    with pytest.raises(InputError, match="line 2: the key 'a' is given twice"):
        parse_mapping(b"a: 1\na: 2", "", is_bundled=True)


def test_a_template_that_is_edited_is_read_again(own_templates):
    for trials in (2, 3):
        text = f"description: Mine.\nconcurrency: [1]\ntrials: {trials}\nduration_s: 5"
        own_templates("suites/mine.yaml", text)
        assert Catalogue().get(Suite, "mine").trials == trials
