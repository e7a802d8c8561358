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
