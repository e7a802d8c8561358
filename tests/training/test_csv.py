import gzip

import numpy as np
import pytest

from tynx.utils.data import CSVDataset

CLEAN = "length,weight,kind\n5.1,1250.5,café\n-4.25,3,tea\n0.5,20100,café\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
BODY = CLEAN.partition("\n")[2]

SAME = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "dos": CLEAN.encode("cp1252") + b"\x1a",
    "windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "separator hint": "sep=;\n" + GERMAN,
    "spaces": CLEAN.replace(",", "   "),
    "padding": CLEAN.replace(",", " , "),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "title": "Drinks, by weight\nYear,2024\n\n" + CLEAN,
    "padded title": "Getränke;;\n;;\n" + GERMAN,
    "title and no header": "Drinks\n" + BODY,
    "no header": BODY,
    "no header, decimal commas": GERMAN.partition("\n")[2],
    "note": CLEAN + "\nExported on Monday\n",
    "comment": CLEAN.replace("\n-4", "\n# checked\n-4"),
    "repeated header": CLEAN.replace("\n-4", "\nlength,weight,kind\n-4"),
    "margins": "".join(f",{line},\n" for line in CLEAN.splitlines()),
    "row numbers": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "thousands": CLEAN.replace("1250.5", '"1,250.5"').replace("20100", '"20,100"'),
    "german thousands": GERMAN.replace("1250", "1.250").replace("20100", "20.100"),
    "typography": GERMAN.replace("1250", "1\u202f250").replace("-", "−"),
    "accounting": CLEAN.replace("-4.25", "(4.25)").replace("20100", "2.01E+04"),
}


def read(tmp_path, contents, *args, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return CSVDataset(path, *args, **options)


@pytest.mark.filterwarnings("error", "ignore:.*not Unicode")
@pytest.mark.parametrize("variant", SAME)
def test_the_same_data_however_it_was_saved(tmp_path, variant):
    dataset = read(tmp_path, SAME[variant])
    expected = np.float32([[5.1, 1250.5], [-4.25, 3], [0.5, 20100]])
    np.testing.assert_array_equal(dataset.arrays[0], expected, strict=True)
    assert (dataset.arrays[1].tolist(), dataset.classes) == ([0, 1, 0], ["café", "tea"])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (CLEAN.replace("-4.25", ""), "row 3: .*'length', got an empty cell"),
        ("Title\n\n" + CLEAN.replace(",3,", ",n/a,"), "row 5: .*'weight', got 'n/a'"),
        (CLEAN.replace("5.1", "5.1 cm"), "row 2: .*got '5.1 cm'"),
        (CLEAN.replace("5.1", "1e99"), "row 2: .*got '1e99'"),
        (CLEAN.replace("5.1", "10²"), "row 2: .*got '10²'"),
        (CLEAN.replace("-4.25", "-4,25"), "row 3: expected 3 cells, got 4"),
        (CLEAN.replace(",tea", ""), "row 3: expected a label"),
        (CLEAN.replace("tea", '"tea'), "row 3: a quote opens"),
        (CLEAN.replace("tea", "Café."), "row 3: .*one spelling"),
        (CLEAN + "1.35,21353.5,Total\n", "row 5: .*'Total' row"),
        (GERMAN.replace("0,5;2", "0.5;2"), "row 4: expected one decimal mark"),
        ("a;b\n1,250;0\n2,500;1\n", "row 2: '1,250' may have decimals or thousands"),
        ("a;b\n1.250;0\n2.500;1\n", "row 2: '1.250' may have decimals or thousands"),
        ("area,price\n1,$5\n2,$7.5\n", r"row 2: .*got '\$5'"),
        ("area,price\n1,5\n2,7.5\n3,oops\n", "row 4: .*got 'oops'"),
        ("0,1,2\n5,6,7\n8,9,1\n", "row 1: cannot tell"),
        ("1,2\n" + BODY, "row 1: expected 3 cells, got 2"),
        (CLEAN.replace("-4.25,3,tea", "#N/A,3"), "row 3: expected a label"),
        (CLEAN.replace("-4.25,3,tea", "#7,3"), "row 3: expected a label"),
        (CLEAN + "5 kg\n", "row 5: expected a label"),
        ("5 cm,3 kg,tea\n" + BODY, "row 1: cannot tell"),
        ("a,b\n", "only a header"),
        ("", "no rows"),
        (b"PK\x03\x04\x14\x00", "save it as CSV"),
        ("<!DOCTYPE html><html>", "HTML"),
    ],
)
def test_a_problem_names_its_row_and_cause(tmp_path, contents, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, contents)


def test_options_settle_what_is_ambiguous(tmp_path):
    for decimal, value in [(",", 1.25), (".", 1250)]:
        assert read(tmp_path, "a;b\n1,250;0\n", decimal=decimal)[0][0].item() == value
    assert [len(read(tmp_path, "0,1,2\n5,6,7\n", header=given)) for given in (True, False)] == [
        1,
        2,
    ]
    assert len(read(tmp_path, "1,2\n" + BODY, skip_rows=1)) == 3
    russian = "x,y\n1,чай\n2,кофе\n".encode("cp1251")
    assert read(tmp_path, russian, encoding="cp1251").classes == ["кофе", "чай"]


def test_choosing_columns(tmp_path):
    dataset = read(tmp_path, "Drinks, hot, 2024\n" + CLEAN, " Weight", ["length"])
    assert (dataset.feature_names, dataset.target_name) == (["length"], "weight")
    assert [field.tolist() for field in dataset[1]] == [[-4.25], 3.0]
    assert read(tmp_path, CLEAN, classes=["tea", "milk", "café"]).arrays[1].tolist() == [2, 0, 2]
    assert len(read(tmp_path, CLEAN, None, [0, 1])[0]) == 1
    kinds = [read(tmp_path, "x,y\n1,2.0\n", target_dtype=d)[0][1].dtype for d in (None, "float32")]
    assert kinds == ["int64", "float32"]
    with pytest.raises(ValueError, match=r"named 'label', got \['length', 'weight', 'kind'\]"):
        read(tmp_path, CLEAN, "label")


@pytest.mark.parametrize("word", ["é", "Århus", "µm", "niño", "Größe", "São", "€", "œuf", "Þór"])
def test_a_western_file_is_read_as_one_and_the_guess_is_named(tmp_path, word):
    contents = f"x,y\n1,{word}\n2,tea\n".encode("cp1252")
    with pytest.warns(UserWarning, match="cp1252.*pass encoding=") as caught:
        assert set(read(tmp_path, contents).classes) == {word, "tea"}
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_come_late(tmp_path, encoding):
    contents = ("x,y\n" + "1.000000000000001,tea\n" * 12_000 + "2,café\n").encode(encoding)
    if encoding == "cp1252":
        with pytest.warns(UserWarning, match="'café'"):
            read(tmp_path, contents)
    given = None if encoding == "utf-8" else encoding
    assert read(tmp_path, contents, encoding=given).classes == ["café", "tea"]


def spectra(rows=12):
    values = np.random.default_rng(0).uniform(0.1, 0.9, (rows, 4)).round(2)
    return [[*map(str, row), ("oak", "pine")[index % 2]] for index, row in enumerate(values)]


def joined(*rows):
    return "".join(",".join(row) + "\n" for row in rows)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "header", ["400,450,500,550,class", "0,1,2,3,label", "7157,672,1956,25,Species"]
)
def test_a_header_of_numbers_and_a_name_for_labels(tmp_path, header):
    dataset = read(tmp_path, header + "\n" + joined(*spectra()))
    assert (len(dataset), dataset.classes) == (12, ["oak", "pine"])


@pytest.mark.parametrize(
    "contents",
    [
        "400,450,500,550,Baum\n" + joined(*spectra()),
        "400.5,433.1,470.2,551.9,Baum\n" + joined(*spectra()),
        "400,450,500,550\n" + joined(*(row[:4] for row in spectra())),
        "2019,2020,2021\n1800,2500,2100\n2200,1900,2300\n",
    ],
)
def test_numbers_that_may_be_a_header_are_not_taken_for_a_sample(tmp_path, contents):
    with pytest.raises(ValueError, match=r"row 1: cannot tell .* pass header="):
        read(tmp_path, contents)
    assert len(read(tmp_path, contents, header=True)) == contents.count("\n") - 1


def test_a_first_row_with_a_class_of_its_own_is_data_and_is_said(tmp_path):
    with pytest.warns(UserWarning, match="row 1: .* read as data"):
        dataset = read(tmp_path, "0.5,0.2,0.7,0.3,elm\n" + joined(*spectra()))
    assert (len(dataset), dataset.classes) == (13, ["elm", "oak", "pine"])


@pytest.mark.filterwarnings("error")
def test_random_tables_without_a_header_keep_their_first_row(tmp_path):
    random = np.random.default_rng(0)
    for trial in range(60):
        shape = random.integers(20, 40), random.integers(2, 7)
        values = random.integers(1, 6, shape) if trial % 2 else random.normal(size=shape).round(2)
        assert len(read(tmp_path, joined(*values.astype(str)))) == shape[0]


def test_a_sample_that_equals_a_header_of_numbers_stays(tmp_path):
    assert len(read(tmp_path, "0,1,2\n5,6,7\n0,1,2\n", header=True)) == 2


@pytest.mark.parametrize("short", ["#7,8", "#7", "# seven,8", "New York"])
def test_a_row_that_was_cut_short_does_not_vanish(tmp_path, short):
    contents = f"order,items,price\n#5,2,10.5\nSan José,3,14.5\n{short}\n"
    with pytest.raises(ValueError, match=r"row 4: .*an empty cell"):
        read(tmp_path, contents, "price", ["items"])


@pytest.mark.parametrize("remark", ["#checked", "New York"])
def test_a_remark_that_may_be_a_row_is_said(tmp_path, remark):
    contents = f"city,items,price\nRome,2,10.5\nOslo,3,14.5\n{remark}\n"
    with pytest.warns(UserWarning, match=f"row 4: skipped '{remark}'"):
        assert len(read(tmp_path, contents, "price", ["items"])) == 2


def test_labels_with_leading_zeros(tmp_path):
    contents = "x,agent\n1,007\n2,7\n"
    with pytest.warns(UserWarning, match="'007' is read as the number 7"):
        assert read(tmp_path, contents).arrays[1].tolist() == [7, 7]
    assert read(tmp_path, contents, classes=["7", "007"]).arrays[1].tolist() == [1, 0]
