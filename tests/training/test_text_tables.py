import json

import pytest

from tynx.extend.data import Table, read_records

ROWS = [
    ("Fine, but slow; I waited 2 days", "bad"),
    ('"Superb" is the word', "good"),
    ("#1 in my book", "good"),
    ("Never again", "bad"),
]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def quoted(delimiter, rows=ROWS):
    return "".join(f'"{text.replace(chr(34), 2 * chr(34))}"{delimiter}{y}\n' for text, y in rows)


def written(tmp_path, contents):
    path = tmp_path / "texts"
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return path


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "contents",
    [
        "text,label\n" + quoted(","),
        "Kommentar;Urteil\n" + quoted(";"),
        "Reviews\n\ntext|label\n" + quoted("|") + "\nExported on Monday\n",
        "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS),
        quoted(","),
    ],
)
def test_sentences_in_a_csv(tmp_path, contents):
    table = Table.from_csv(written(tmp_path, contents), has_text=True)
    assert list(zip(*table.columns, strict=True)) == ROWS


def test_a_text_may_have_lines_with_commas(tmp_path):
    rows = [("Dear all,\nthanks, and bye", "good"), *ROWS]
    table = Table.from_csv(written(tmp_path, "text,label\n" + quoted(",", rows)), has_text=True)
    assert list(zip(*table.columns, strict=True)) == rows


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ('text,label\n"Open,bad\nshut",good\nFine,bad\n', "row 2: a quote opens"),
        ("Reviews,May\ntext,label\n" + quoted(","), "row 2: .*looks like a header.*skip_rows=1"),
        ("a cat is on the mat,a mat is under it\nI ran home,Home I ran\n", "row 1: cannot tell"),
    ],
)
def test_no_sentence_vanishes(tmp_path, contents, message):
    with pytest.raises(ValueError, match=message):
        Table.from_csv(written(tmp_path, contents), has_text=True)


@pytest.mark.parametrize(
    "contents",
    [
        LINES,
        "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
        LINES.encode("utf-16"),
        LINES.replace("\n", ",\n"),
        json.dumps(RECORDS, indent=2),
        "".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
)
def test_records_however_they_were_saved(tmp_path, contents):
    table = Table.from_json(written(tmp_path, contents))
    assert (table.names, list(zip(*table.columns, strict=True))) == (["text", "label"], ROWS)


def test_lines_that_are_arrays_stay_apart(tmp_path):
    path = written(tmp_path, '[{"a": 1}]\n\n[{"a": 2}]\n')
    assert read_records(path) == [(1, [{"a": 1}]), (3, [{"a": 2}])]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (LINES[:-5], "row 4: expected JSON"),
        (LINES.replace('"label": "good"', '"text": "x"'), "row 2: .*'text' has two values"),
        (LINES + "3\n", "row 5: expected a JSON object"),
        ("[" * 100_000, "row 1: expected JSON"),
        ("", "got none"),
    ],
    ids=range(5),
)
def test_a_bad_record_is_named(tmp_path, contents, message):
    with pytest.raises(ValueError, match=message):
        Table.from_json(written(tmp_path, contents))
