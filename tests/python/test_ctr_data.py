"""Click data in every format reads as the same examples, and an error in it names its file and line."""

import gzip
import random
import re
from itertools import pairwise

import clicks
import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest
from clicks import COLUMNS, as_csv

from burnish import BurnishError, CTRConfig
from burnish.data import files
from burnish.ranks.collectives import single_process
from burnish.sparse import column_types, text
from burnish.sparse.schema import Schema
from burnish.sparse.sources import ClickDataset


def read(data, purpose="train", schema=None, **options):
    """Each example as its label, its numbers, and its bags by column."""
    config = CTRConfig(**options)
    source, examples = ClickDataset(data, purpose, config), []
    schema = schema or Schema.of(source.summarize(), config)
    for block in iter(source.reader(schema, single_process())(), None):
        keys, offsets, numbers, count = block.keys, block.offsets, block.numbers, sum(schema.numeric.values())
        bags = (keys[start:end] for start, end in pairwise(offsets))
        for row, label in enumerate(block.labels):
            examples.append(
                (
                    label,
                    numbers[row * count : (row + 1) * count],
                    {name: next(bags) for name in schema.widths},
                )
            )
    return examples


def written(path, content):
    content = content if isinstance(content, bytes) else content.encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


ROWS = clicks.rows(30)
CSV = as_csv(ROWS)


def test_cells_become_labels_numbers_and_keys(tmp_path):
    lines = [
        "id,tags,price,label",
        "7,1|2||1,2.5,1",
        f"{2**64 - 1}, ,,0.0",
        "-1,x,-1e3, 0",
        f'007,"x | {2**64}",0,1',
    ]
    found = read(written(tmp_path / "a.csv", "\n".join(lines)), **COLUMNS)
    # Saved tables depend on these hashes.
    x, padded, past = 3227220700513525312, 654991163010273845, 16325955313373585642
    assert found == [
        (1, [2.5], {"id": [7], "tags": [1, 2, 1]}),
        (0, [0], {"id": [2**64 - 1], "tags": []}),
        (0, [-1000], {"id": [2**64 - 1], "tags": [x]}),
        (1, [0], {"id": [padded], "tags": [x, past]}),
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "\ufeff" + CSV.replace("\n", "\r\n") + "\r\n"),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.CSV", "\n" + CSV.replace("\n", "\n\n", 3) + "  \n,,,,\n"),
        ("a.csv", CSV.rstrip().replace(",", " , ")),
        ("a.csv", "".join('"' + line.replace(",", '","') + '"\n' for line in CSV.splitlines())),
        ("a.csv", as_csv({"": range(30)} | ROWS)),
        ("a.csv", CSV.replace("\n", ",,\n")),
        ("a.csv.gz", CSV),
        ("a.tsv", as_csv(ROWS, "\t")),
    ],
    ids=["Windows", "old Mac", "blank rows", "spaces", "quotes", "pandas", "empty columns", "gzip", "tabs"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, content, tmp_path):
    assert read(written(tmp_path / name, content), **COLUMNS) == read(ROWS, **COLUMNS)


GAPS = ROWS | {"user": [None, *ROWS["user"][1:]], "price": [*ROWS["price"][1:], None], "tags": ["a"] * 30}
FORMS = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": lambda text: text.replace(",", "\t").replace(".", ","),
    "bars": lambda text: text.replace(",", "|"),
    "sep": lambda text: "sep=;\n" + text.replace(",", ";"),
    "a title": lambda text: "Clicks\n" + text,
    "a spreadsheet's title": lambda text: "Clicks of March,,,,\n,,,,\n" + text,
    "comments": lambda text: "# Exported, today\n# label: 1 is a click\n" + text,
    "spaces and quotes": lambda text: re.sub(r"item \d+", r'"\g<0>"', text).replace(",", ", "),
    "UTF-16": lambda text: text.encode("utf-16"),
    "letter case": lambda text: text.replace("label,user,item,tags,price", "LABEL,User,Item,TAGS,Price"),
    "NULL": lambda text: text.replace(",,", ",NULL,").replace(",\n", ",NULL\n"),
    "NaN": lambda text: text.replace(",,", ",\\N,").replace(",\n", ",NA\n"),
    "blank rows": lambda text: text.replace("\n", "\n,,,,\n \n,\n"),
    "a title as wide as the header": lambda text: "Clicks, March 2024, all sites, all users, v2\n" + text,
    "joined files": lambda text: "\ufeff" + text + "\ufeff" + text.partition("\n")[0],
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_in_any_form_trains_and_predicts_like_the_clean_one(form, tmp_path):
    file = written(tmp_path / "a.csv", FORMS[form](as_csv(GAPS).replace("None", "")))
    config = CTRConfig(**COLUMNS)
    schema = Schema.of(ClickDataset(GAPS, "train", config).summarize(), config)
    for options in (COLUMNS, {}):
        found, expected = (
            [(*row[:2], [*row[2].values()]) for row in read(each, **options)] for each in (file, GAPS)
        )
        assert found == expected
    assert read(file, "predict", schema) == read(GAPS, "predict", schema)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1", "2.5", "", "NULL", "-1e-3"], [1, 2.5, 0, 0, -0.001]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["17.0", "18.0", "nan"], None),
        (["007", "12e34", "1.2E+15"], None),
        (["1.2.3", "10.0.0.1", "31.01.2024"], None),
        (["1.5", "NA", "small", "large"], None),
        (["\N{MINUS SIGN}1.5", "2"], [-1.5, 2]),
        (["1.234567e+10", "2.000000e+11"], [1.234567e10, 2e11]),
        ([f"{key:.18e}" for key in (3, 17, 12345678901)], None),
        (["10.1", "10.10", "9.3", "4.4.2"], None),
        (["3,17", "5", "4,9,2"], None),
    ],
)
def test_decimals_are_numbers_and_all_else_is_a_category(cells, numbers, tmp_path):
    columns = {"label": [1] * len(cells), "x": cells}
    for data in (columns, written(tmp_path / "a.tsv", as_csv(columns, "\t"))):
        found = read(data)
        if numbers:
            assert [row[1][0] for row in found] == pytest.approx(numbers)
        else:
            assert [len(row[2]["x"]) for row in found] == [1] * len(cells)
        assert not any(row[1] for row in read(data, category_columns=["x"]))


@pytest.mark.parametrize("cell", ["#DIV/0!", "1,234.5", "1,234", "2,5", "2.5%"])
def test_an_ambiguous_cell_among_decimals_is_refused(cell, tmp_path):
    with pytest.raises(BurnishError, match=f"line 4: x is '{cell}'.*category_columns"):
        read(written(tmp_path / "a.tsv", as_csv({"label": [1] * 3, "x": [1.5, 2, cell]}, "\t")))


@pytest.mark.parametrize(
    "cells",
    [
        ["?", "?", "?", "1.5", "2.5"],
        *(
            [form.format(1.5), form.format(2.5)]
            for form in ("-${}", "₹{}", "{} USD", "USD {}", "{}kg", "({})")
        ),
        [[0.5, 1.5], [2.5, 1.0]],
        ["3,17", "5", "4,9"],
    ],
    ids=str,
)
def test_what_may_be_decimals_is_never_hashed_silently(cells):
    columns = {"label": [1] * len(cells), "x": cells}
    with pytest.raises(BurnishError, match=r"\bx\b.*category_columns"):
        read(columns)
    assert all(row[2]["x"] for row in read(columns, category_columns=["x"]))


def test_an_option_settles_what_a_comma_means():
    columns = {"label": [1, 1], "x": ["3,25", "5"]}
    assert [row[1] for row in read(columns, numeric_columns=["x"])] == [[3.25], [5]]
    assert [row[2]["x"] for row in read(columns, list_columns=["x"], list_separator=",")] == [[3, 25], [5]]


def test_a_row_of_nulls_is_blank(tmp_path):
    file = written(tmp_path / "a.csv", CSV + "NULL,NULL,NULL,\\N,NULL\n")
    assert read(file, **COLUMNS) == read(ROWS, **COLUMNS)


def test_a_decimal_after_the_inspected_rows_is_not_hashed(tmp_path, monkeypatch):
    monkeypatch.setattr(column_types, "INSPECTED_ROWS", 3)
    file = written(tmp_path / "a.csv", as_csv({"label": [1] * 5, "id": "abcde", "x": [0, 0, 0, 0, 0.5]}))
    with pytest.raises(BurnishError, match=r"line 6: x is '0\.5'.*numeric_columns"):
        read(file)
    assert read(file, numeric_columns=["x"])[-1][1] == [0.5]


def test_a_folders_held_out_rows_are_not_trained_on(tmp_path):
    for name, key in {"train.csv": 1, "test.csv": 2}.items():
        written(tmp_path / name, f"label,id\n1,{key}\n")
    written(tmp_path / "README.md", "Some clicks.")
    one, two = ([(1, [], {"id": [key]})] for key in (1, 2))
    assert (read(tmp_path), read(tmp_path, "evaluate")) == (one, two)
    splits = "[{split: train, path: test.csv}, {split: validation, path: train.csv}]"
    written(tmp_path / "README.md", f"---\nconfigs: [{{config_name: a, data_files: {splits}}}]\n---\n")
    assert (read(tmp_path), read(tmp_path, "evaluate")) == (two, one)


def test_parquet_and_rows_in_memory_read_like_csv(tmp_path):
    gaps = ROWS | {"user": [None, *ROWS["user"][1:]]}
    expected = read(written(tmp_path / "a.csv", as_csv(gaps).replace("None", "")), **COLUMNS)
    typed = gaps | {
        "tags": [tags.split("|") for tags in ROWS["tags"]],
        "label": list(map(bool, ROWS["label"])),
    }
    table = pa.table(typed | {"item": pa.array(ROWS["item"]).dictionary_encode()})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=7)
    in_memory = [
        table,
        table.to_pylist(),
        table.to_pandas(),
        datasets.Dataset.from_dict(typed),
        lambda: table.to_batches(4),
    ]
    for data in (tmp_path / "a.parquet", *in_memory):
        assert read(data, numeric_columns=["price"]) == expected


def test_a_folder_is_read_in_order_without_its_markers(tmp_path):
    for name in ("b/part.csv", "a/part.csv.gz", "a/_SUCCESS", ".cache/x.csv", "a/empty.csv", "c/header.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        content = {"b": "id,label\n2,0\n", "c": "label,id\n"}.get(name[0], "label,id\n1,1\n")
        written(tmp_path / name, "" if "empty" in name else content)
    assert read(tmp_path) == [(1, [], {"id": [1]}), (0, [], {"id": [2]})]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label,id,price\n1,a,1\n\n2,b,1\n", "line 4: the label is '2', but must be 0 or 1"),
        ('label,id,price\n1,"a\nb",1\n,,\nyes,b,1\n', "line 5: the label is 'yes'"),
        ("label,id,price\n1,a,1\n \n,b,1\n", "line 4: the label is ''"),
        ("label,id,price\n1,a,1\n0,b\n", "line 3: there are 2 cells, but the header has 3"),
        ("label,id,price\n1,a,cheap\n", "line 2: price is 'cheap', but must be a finite number"),
        ("label,id,price\n1,a,1\n1,a,1e50\n", "line 3: price is '1e50'"),
        ('label,price,id\n1,1,"a\n0,2,b\n', "line 2: a cell that starts with . must end with one"),
        (b"label,id,price\n1,a,1\n1,caf\xe9,1\n", "line 3: this is not UTF-8"),
        ("label,id,price\n" + "1,a,1\n" * 300_000 + "3,a,1\n", "line 300002: the label is '3'"),
        ("label,id,id,price\n", "has two columns called 'id'"),
        ("y,id,price\n", "has no column 'label', which label_column names. Its columns are: y, id, price"),
        ("", "is empty"),
    ],
    ids=lambda value: None if len(value) < 100 else "long",
)
def test_an_error_in_csv_is_named(content, message, tmp_path):
    with pytest.raises(BurnishError, match=rf"bad\.csv,? {message}"):
        read(written(tmp_path / "bad.csv", content), numeric_columns=["price"])


def test_an_error_in_parquet_or_gzip_is_named(tmp_path):
    pyarrow.parquet.write_table(pa.table({"label": [0, 1, 5], "id": [1, 2, 3]}), tmp_path / "a.parquet")
    with pytest.raises(BurnishError, match=r"a\.parquet, row 3: the label is 5"):
        read(tmp_path / "a.parquet")
    for name, content in {"b.parquet": CSV, "b.csv.gz": CSV, "b.gz": "1 1 1 5\n" * 99}.items():
        (tmp_path / name).write_bytes(gzip.compress(content.encode())[:-9])
        with pytest.raises(BurnishError, match=f"Cannot read .*{name}"):
            read(tmp_path / name)


def as_slot_text(form, label, numbers, bags):
    slots = {"1": [int(label)], "2": numbers, **bags}
    if form == "slot_counts":
        # Producers pad an empty slot with the key 0.
        return " ".join(
            f"{len(values or [0])} {' '.join(map(str, values or [0]))}" for values in slots.values()
        )
    pairs = [(slot, str(value)) for slot, values in slots.items() for value in values]
    return " ".join(":".join(pair if form == "slot_key" else pair[::-1]) for pair in pairs)


@pytest.mark.parametrize("form", ["slot_counts", "slot_key", "key_slot"])
@pytest.mark.parametrize(
    ("name", "start", "end"), [("part-0", "", "\n"), ("part-0.gz", "\ufeff", " \r\n\r\n")]
)
def test_paddles_three_slot_formats_give_what_was_written(form, name, start, end, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 100)
    draw = random.Random(0)

    def bags(least):
        return {
            slot: [draw.randrange(1, 2**64) for _ in range(draw.randint(least, 3))]
            for slot in ("3", "29", "300")
        }

    examples = [(draw.randrange(2), [draw.randrange(99) / 4, -1.5], bags(row == 0)) for row in range(60)]
    file = written(
        tmp_path / name, start + "".join(as_slot_text(form, *example) + end for example in examples)
    )
    names = {"column_names": ["1", "2", "3", "29", "300"]} if form == "slot_counts" else {}
    assert read(file, numeric_columns=["2"], **names) == examples
    written(file, start + "".join(as_slot_text(form, *example) + end for example in examples) + "?")
    with pytest.raises(BurnishError, match=f"line {60 * end.count(chr(10)) + 1}: "):
        read(file, numeric_columns=["2"], **names)


def test_slots_may_be_named_or_positional_and_may_be_left_out(tmp_path):
    assert read(written(tmp_path / "a", "1 0 2 17 42 1 9\n")) == [(0, [], {"1": [17, 42], "2": [9]})]
    named = written(tmp_path / "b", "id:5 click:1 dense:0.5 dense:2 1:737395\nclick:0 2:4\n")
    options = {"numeric_columns": ["dense"], "ignored_columns": ["id"]}
    assert read(named, **options) == [
        (1, [0.5, 2], {"1": [737395], "2": []}),
        (0, [0, 0], {"1": [], "2": [4]}),
    ]
    assert read(named, category_columns=["2", "8"]) == [
        (1, [], {"2": [], "8": []}),
        (0, [], {"2": [4], "8": []}),
    ]


def test_a_slot_that_the_model_lacks_stops_training_but_not_evaluation(tmp_path):
    file, schema = (
        written(tmp_path / "a", "click:1 a:5\nclick:0 b:6\n"),
        Schema("click", {"a": 4}, [], "|", {}),
    )
    with pytest.raises(BurnishError, match="line 2: the model has no slot 'b'"):
        read(file, schema=schema)
    assert read(file, "evaluate", schema) == [(1, [], {"a": [5]}), (0, [], {"a": []})]


@pytest.mark.parametrize("name", ["day_0", "train.txt", "a.tsv"])
def test_criteos_tsv_reads_like_the_same_cells_under_a_header(name, tmp_path):
    lines = [
        ["1", "5", "", "-2", *["0"] * 10, "68fd1e64", "", *["00123456"] * 23, ""],
        ["0", *[""] * 38, "a"],
    ]
    body = "".join("\t".join(line) + "\n" for line in lines)
    headed = written(tmp_path / "headed.tsv", "\t".join(text.CRITEO_COLUMNS) + "\n" + body)
    expected = read(headed, numeric_columns=text.CRITEO_COLUMNS[1:14])
    assert read(written(tmp_path / name, body)) == expected and expected[0][1][:3] == [5, 0, -2]
    unlabelled = written(tmp_path / name, "".join("\t".join(line[1:]) + "\n" for line in lines))
    assert [example[1:] for example in read(unlabelled, "predict")] == [example[1:] for example in expected]


@pytest.mark.parametrize(
    ("form", "line", "message"),
    [
        ("slot_counts", f"1 1 1 {2**64}", f"the key '{2**64}' does not fit in 64 bits"),
        ("slot_counts", "1 1 1 -5", "the key '-5' is not a non-negative whole number"),
        ("slot_counts", "1 2 1 5", "the label is '2', but must be 0 or 1"),
        ("slot_counts", f"1 1 {2**63} 5", "the line ends before the slot '1' is complete"),
        ("slot_counts", "1 1 1 5 6", "the line has extra values after its 2 slots"),
        ("slot_key", f"0:1 1:{2**70}", "the key '.*' does not fit in 64 bits"),
        ("slot_key", "0:0.5 1:5", "the label is '0.5'"),
        ("slot_key", "1:5", "there must be one label, in the slot '0', but there are 0"),
        ("key_slot", "1:0 5", "'5' is not of the form key:slot"),
        ("key_slot", "1:0 5é:1", r"the key '5\?\?' is not a non-negative whole number"),
        ("key_slot", "1:0 \0", "this is not UTF-8 text"),
        ("key_slot", "9" * (2**24 + 1), "this line is longer than the limit of 16,777,216"),
        ("criteo", "1\t2", "there must be 40 cells between tabs, but there are 2"),
        ("criteo", "1\tx" + "\t" * 38, "I1 is 'x', which is not a finite number"),
    ],
    ids=lambda value: None if len(value) < 100 else "long",
)
def test_an_error_in_slot_text_is_named(form, line, message, tmp_path):
    good = {
        "slot_counts": "1 0 1 5",
        "slot_key": "0:1 1:5",
        "key_slot": "1:0 5:1",
        "criteo": "0" + "\t" * 39,
    }[form]
    with pytest.raises(BurnishError, match=f"bad, line 3: {message}"):
        read(written(tmp_path / "bad", f"{good}\n\n{line}\n{good}\n"), dataset_format=form)


@pytest.mark.parametrize("content", ["1:1 2:17\n", "label,id\n1,2\n"])
def test_a_format_that_the_file_does_not_show_is_asked_for(content, tmp_path):
    with pytest.raises(BurnishError, match="Set dataset_format"):
        read(written(tmp_path / "part-0", content))


def test_what_pandas_makes_of_ids_and_labels_reads_like_the_clean_rows(tmp_path):
    clean = read({"label": [1, 0, 1], "id": [17, None, -12345678901]})
    assert read({"label": [True, False, True], "id": [17.0, float("nan"), -12345678901.0]}) == clean
    assert read(written(tmp_path / "a.csv", "label,id\nTrue,17.0\nFalse,\nTRUE,-12345678901.0\n")) == clean
    assert read({"label": [1], "id": [0.5]}) == read({"label": [1], "id": ["0.5"]})


def test_a_header_may_break_a_line(tmp_path):
    file = written(tmp_path / "a.csv", 'label,"user\nid"\n1,5\n')
    assert read(file) == [(1, [], {"user\nid": [5]})]


def test_linked_folders_are_read_once(tmp_path):
    for name in ("days/20240101", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
        written(tmp_path / name / "a.csv", "label,id\n1,5\n")
    (tmp_path / "days/20240102").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "days/loop").symlink_to(tmp_path / "days")
    assert len(read(tmp_path / "days")) == 2


def test_splits_and_slots_out_of_place_are_refused(tmp_path):
    with pytest.raises(BurnishError, match="the splits train"):
        read(datasets.DatasetDict(train=datasets.Dataset.from_dict(ROWS)))
    config = CTRConfig(ignored_columns=["2"])
    schema = Schema.of(
        ClickDataset(written(tmp_path / "a", "1 0 1 5 1 7\n"), "train", config).summarize(), config
    )
    with pytest.raises(BurnishError, match="still needs a label"):
        read(written(tmp_path / "b", "1 5 1 7\n"), "predict", schema, ignored_columns=["2"])
