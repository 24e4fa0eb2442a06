"""Files as people save them read like the clean file, or get a message with the cause."""

import csv
import gzip
import json
import random

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from burnish import BurnishError
from burnish.data import files, load_dataset, map_columns

ROWS = [
    {"prompt": "Café, or tea?", "answer": "007"},
    {"prompt": 'Say "none"\non two lines', "answer": "NA"},
    {"prompt": "A lot", "answer": "1e5"},
    {"prompt": "When?", "answer": "2024-01-01"},
]
CSV = 'prompt,answer\n"Café, or tea?",007\n"Say ""none""\non two lines",NA\nA lot,1e5\nWhen?,2024-01-01\n'
TSV = 'prompt\tanswer\nCafé, or tea?\t007\n"Say ""none""\non two lines"\tNA\nA lot\t1e5\nWhen?\t2024-01-01\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FILES = {
    "rows.csv": CSV,
    "rows.tsv": TSV,
    "rows.jsonl": JSONL,
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
}
SAVINGS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n", 1) + "\n\n",
    "no last newline": str.rstrip,
}


def read(path, split="train", streaming=False):
    return list(load_dataset(str(path), None, split, streaming))


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("saving", SAVINGS)
def test_every_value_arrives_as_typed(name, saving, save):
    text = SAVINGS[saving](FILES[name])
    assert read(save(name, text)) == ROWS
    assert read(save(name + ".gz", gzip.compress(text.encode())), streaming=True) == ROWS


@pytest.mark.parametrize("seed", range(20))
def test_any_table_that_csv_writes_is_read_back(seed, tmp_path):
    draw = random.Random(seed)
    rows = [{key: "".join(draw.choices('a0,;"\t\n é', k=6)) + "x" for key in "ab"} for _ in range(5)]
    with open(tmp_path / "rows.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["a", "b"])
        writer.writeheader()
        writer.writerows(rows)
    assert read(tmp_path / "rows.csv") == rows


def test_padding_is_dropped_from_names_and_kept_in_cells(save):
    assert read(save("rows.csv", " a , b \n1,2\n")) == [{"a": "1", "b": "2"}]
    assert read(save("rows.csv", "a,b\nThe sky, is blue\n")) == [{"a": "The sky", "b": " is blue"}]


def test_a_configuration_is_a_subfolder_if_there_is_one(save, tmp_path, caplog):
    save("main/train.csv", CSV)
    assert list(load_dataset(str(tmp_path), "main")) == ROWS
    assert list(load_dataset(str(tmp_path / "main"), "main")) == ROWS
    assert caplog.text.count("'main' is not used") == 1


def test_text_is_a_row_a_line(save):
    assert read(save("rows.txt", "\ufeffOne\r\n\r\n007\r\n")) == [{"text": "One"}, {"text": "007"}]


def test_a_spreadsheets_index_empty_rows_and_chats(save):
    text = ',messages ,note\n0," [{""role"": ""user"", ""content"": ""Hi""}]",\n,,\n'
    assert read(save("rows.csv", text)) == [{"messages": [{"role": "user", "content": "Hi"}], "note": None}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.csv", CSV.encode("cp1252"), "line 2: this is not UTF-8"),
        ("rows.jsonl", JSONL.encode("utf-16"), "line 1: this is not UTF-8"),
        ("rows.txt", "Hello".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("rows.csv", "prompt;answer\nWhy?;So.\n", "line 1: the columns are separated by semicolons"),
        ("rows.tsv", CSV, "line 1: the columns are separated by commas"),
        ("rows.csv", "My prompts\n" + CSV, "line 2: .*title above the header"),
        ("rows.csv", "My prompts,\n" + CSV, "line 2: .*title above the header"),
        ("rows.csv", CSV + "One, two,3\n", "line 7: 3 cells do not fit"),
        ("rows.csv", CSV + '"Open,3\nMore,4\n', "line 7: .*must end with one"),
        ("rows.csv", "a,a\n1,2\n", "two columns are called 'a'"),
        ("rows.jsonl", JSONL + '{"prompt": \n', "line 5: this is not valid JSON"),
        ("rows.jsonl", JSONL + "7\n", "line 5: each row must be an object"),
        ("rows.json", '\n[\n{"a": 1},\n]', r"line \d: this is not valid JSON"),
        ("rows.json", "[" * 100_000, "limit of 100 levels"),
        ("rows.jsonl", JSONL + '{"a":' * 101 + "1" + "}" * 101, "line 5: .*limit of 100 levels"),
        ("rows.csv", "prompt, answer\nWhy?, 007\n", "line 2: a space follows the separator"),
        ("rows.csv", "messages\n[{'role': 'user'}]\n", "line 2: .*Write them with json.dumps"),
        ("rows.csv", "prompt,answer\n", "There are no rows in"),
        ("rows.jsonl", "", "There are no rows in"),
        ("rows.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-20], "Cannot read"),
        ("rows.parquet", "not parquet", "Cannot read"),
        ("rows.xlsx", "PK", r"files that end in \.jsonl"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_named_with_the_cause(name, content, message, save):
    with pytest.raises(BurnishError, match=message) as caught:
        read(save(name, content))
    assert name in str(caught.value)


def test_the_limit_is_on_a_row_and_not_on_a_list_of_them(save, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 100)
    assert read(save("rows.json", json.dumps(ROWS))) == ROWS
    with pytest.raises(BurnishError, match=r"rows\.jsonl, line 5: this line is longer than the limit"):
        read(save("rows.jsonl", JSONL + json.dumps({"prompt": "a" * 100})))


def test_only_depth_counts_as_nesting(save):
    rows = [{"wide": [[0]] * 200}, json.loads('{"a":' * 100 + "1" + "}" * 100)]
    assert read(save("rows.jsonl", "\n".join(map(json.dumps, rows)))) == rows


@pytest.mark.parametrize("streaming", [False, True])
def test_parquet(streaming, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet", streaming=streaming) == ROWS


def test_folders_globs_and_slices(save, tmp_path):
    save("set/train.csv", CSV)
    save("set/test.jsonl", JSONL.splitlines()[0])
    save("set/README.md", "Some rows.")
    assert read(tmp_path / "set") == ROWS
    assert read(tmp_path / "set", "test") == ROWS[:1]
    assert read(tmp_path / "set/t*") == ROWS[:1] + ROWS
    assert read(tmp_path / "set", "train[75%:]") == ROWS[3:]
    assert read(tmp_path / "set", "train[1:3]", streaming=True) == ROWS[1:3]
    for name in ("set", "set/train.csv"):
        with pytest.raises(BurnishError, match="has no split 'validation', only train"):
            read(tmp_path / name, "validation")


def test_a_folder_that_datasets_saved(tmp_path):
    datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved", "test") == ROWS


@pytest.mark.parametrize("name", ["rows.jsonl", "data/rows.csv", "./data", "data/*.parquet"])
def test_a_missing_file_is_not_sought_on_the_hub(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BurnishError, match="There is no file or folder"):
        read(name)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ConnectionError("Couldn't reach 'some/rows' on the Hub"), "Check the name and the network"),
        (datasets.exceptions.DatasetNotFoundError("'some/rows' is a gated dataset"), "hf auth login"),
        (ValueError("Config name is missing.\nPlease pick one"), "Config name is missing. Please pick one"),
    ],
)
def test_the_hubs_refusals_are_explained(error, message, monkeypatch):
    def refuse(*_, **__):
        raise error

    monkeypatch.setattr(datasets, "load_dataset", refuse)
    with pytest.raises(BurnishError, match=f"Cannot load the dataset some/rows: .*{message}"):
        read("some/rows")


@pytest.mark.parametrize("streaming", [False, True])
def test_columns_are_renamed_and_prompts_built(streaming, save):
    path = save("dolly.csv", "Instruction,context,response\nAdd {1}.,,007\n")
    rows = load_dataset(str(path), None, "train", streaming)
    renamed = map_columns(rows, {"prompt": "instruction"})
    assert list(renamed) == [{"prompt": "Add {1}.", "context": None, "response": "007"}]
    [row] = map_columns(rows, {"completion": "response"}, "{instruction}\n{context}")
    assert row["prompt"] == [{"role": "user", "content": "Add {1}.\n"}]
    assert row["completion"] == [{"role": "assistant", "content": "007"}]
    [pair] = map_columns([{"q": "Why?", "chosen": "So.", "rejected": "No."}], {}, "{q}")
    assert [pair["chosen"], pair["rejected"]] == [
        [{"role": "assistant", "content": answer}] for answer in ("So.", "No.")
    ]


@pytest.mark.parametrize(
    ("columns", "template", "message"),
    [
        ({"prompt": "query"}, None, "Row 1 .*no column `query`. Its columns are: question"),
        ({}, "{query}", "Row 1 .*no column `query`"),
        ({}, "{question", "cannot be filled in"),
        ({}, "question", "names no column"),
        ({}, "Solve {question}", "Row 2 .*is empty"),
    ],
)
def test_a_bad_mapping_is_explained(columns, template, message):
    with pytest.raises(BurnishError, match=message):
        list(map_columns([{"question": "Why?"}, {"question": None}], columns, template))
