"""Files as people save them read like the clean file, or get a message with the cause."""

import csv
import gzip
import json
import random

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import runs

from burnish import BurnishError, DatasetMixtureConfig, get_dataset
from burnish.cli import main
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
CHAT = [{"role": "user", "content": 'It\'s "None"} {\\n'}, {"role": "assistant", "content": "array(é)\n"}]
SHORT_CARD = "---\nconfigs:\n- config_name: a\n  data_files: a.csv\n---\nSome rows.\n"
FILES = {
    "rows.csv": CSV,
    "rows.tsv": TSV,
    "rows.jsonl": JSONL,
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "one line.json": json.dumps({"data": ROWS}),
    "jq.json": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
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
        path.parent.mkdir(parents=True, exist_ok=True)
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


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_with_a_byte_order_mark(name, encoding, save):
    assert read(save(name, ("\ufeff" + FILES[name].replace("\n", "\r\n")).encode(encoding))) == ROWS


def table(rows, delimiter=",", padding=""):
    """As a spreadsheet writes it, with `padding` after each delimiter."""

    def quoted(cell):
        return '"' + cell.replace('"', '""') + '"' if set(cell) & set(delimiter + '"\n') else cell

    lines = [list(rows[0]), *(row.values() for row in rows)]
    return "".join((delimiter + padding).join(map(quoted, line)) + "\n" for line in lines)


ABOVE = {
    "nothing": "",
    "sep": "sep={0}\n",
    "a title": "My prompts\n",
    "a word": "Export\n\n",
    "a title with a comma": "Prompts, March 2024\n\n",
    "a spreadsheet's title": "Prompts{0}\n{0}\n",
    "details": "Exported{0}2024-03-01\nRows{0}4\n\n",
    "comments": '# Made by "a script", v2\n#\n# columns: prompt, answer\n',
}


@pytest.mark.parametrize("above", ABOVE)
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_table_reads_like_the_clean_one(delimiter, above, save):
    rows = [{"prompt": "# A heading; or|not", "answer": " 1,5"}, *ROWS]
    for padding in ("", " "):
        assert (
            read(save("rows.csv", ABOVE[above].format(delimiter) + table(rows, delimiter, padding))) == rows
        )


@pytest.mark.parametrize(
    "above",
    ["", "My questions\n", "Export\n\n", "Fragen;\n", "My questions\nof March\n", "# a; b c\n", "sep=;\n"],
)
def test_a_header_is_found_whatever_its_names(above, save):
    rows = [{"Frage": "Hello", "Art": "text"}, {"Frage": "Why, then?", "Art": "1,5"}]
    assert read(save("rows.csv", above + table(rows, ";"))) == rows


@pytest.mark.parametrize("name", ["text", "sentence"])
@pytest.mark.parametrize(
    "cells",
    [
        ["a;b", "c;d"],
        ["a|b", "c|d"],
        ["# One", "two"],
        ["Yes, sir", "No", "One, two, three"],
        ["Yes, sir", "No, madam"],
        ["One", "Yes, sir", "No, madam", "Yes, please"],
        ["a\tb", "c\td"],
    ],
)
def test_one_column_keeps_its_delimiters(name, cells, save):
    expected = [{name: cell} for cell in cells]
    for above in ("", "# A comment\n"):
        assert read(save("rows.csv", above + "\n".join([name, *cells]))) == expected


def test_a_header_may_start_with_a_hash(save):
    assert read(save("rows.csv", "#,q,a\nx,Why,So\n")) == [{"#": "x", "q": "Why", "a": "So"}]
    assert read(save("rows.csv", "# prompt,answer\nWhy,So\n")) == [{"prompt": "Why", "answer": "So"}]


@pytest.mark.parametrize("seed", range(40))
def test_any_table_that_csv_writes_is_read_back(seed, tmp_path, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(files, "BLOCK_BYTES", draw.choice([50, 1 << 20]))
    names = draw.choice([["text"], ["prompt", "b"], ["a", "b", "c"]])
    rows = [{key: "".join(draw.choices('a0,;|#"\t\n é', k=6)) + "x" for key in names} for _ in range(9)]
    with open(tmp_path / "rows.csv", "w", newline="", encoding="utf-8") as file:
        quoting = draw.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        delimiter = draw.choice(",;\t|") if len(names) > 1 else ","
        writer = csv.DictWriter(file, names, delimiter=delimiter, quoting=quoting)
        writer.writeheader()
        writer.writerows(rows)
    assert read(tmp_path / "rows.csv") == rows


@pytest.mark.parametrize("seed", range(10))
def test_spaces_after_delimiters_go_and_those_inside_quotes_stay(seed, save):
    draw = random.Random(seed)
    rows = [{key: "x" + "".join(draw.choices(', "\n', k=5)) for key in "abc"} for _ in range(9)]
    assert read(save("rows.csv", table(rows, ",", " " * draw.randint(1, 3)))) == rows


def test_joined_files_and_long_comments(save):
    assert read(save("rows.csv", "# A licence\n" * 300 + CSV + CSV)) == ROWS * 2


def test_a_row_that_holds_a_columns_name_is_not_a_header(save):
    rows = [{"user question": "Hello", "answer type": "text"}, {"user question": "Hi", "answer type": "code"}]
    assert read(save("rows.csv", table(rows))) == rows


def test_chats_that_pandas_and_datasets_wrote(tmp_path):
    call = {"type": "function", "function": {"name": "f", "arguments": {"exact": True}}}
    chat = [*({**message, "tool_calls": None} for message in CHAT), {**CHAT[1], "tool_calls": [call]}]
    rows = [{"prompt": chat, "tools": [call], "completion": '[{"from": "Paris", "to": "Rome"}]'}]
    pandas.DataFrame(rows).to_csv(tmp_path / "pandas.csv")
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "datasets.csv")
    assert read(tmp_path / "pandas.csv") == read(tmp_path / "datasets.csv") == rows


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {"chat": CHAT, "id": 1},
        {"prompt": "a", "tests": [{"b": 1}]},
        {"q": "a", "b": ["c"]},
    ],
)
def test_a_file_of_one_row_is_not_taken_for_a_list_of_them(row, save):
    for indent in (None, 2):
        assert read(save("rows.json", json.dumps(row, indent=indent))) == [row]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_json_number_stays_one_and_is_text_as_it_was_typed(streaming, save):
    typed = ["42", "1.10", "1e5", "0.5", "-0.0", "12345678901234567890.5"]
    path = save("rows.jsonl", "".join(f'{{"n": {number}}}\n' for number in typed))
    rows = load_dataset(str(path), streaming=streaming)
    assert [row["n"] for row in rows] == list(map(json.loads, typed))
    chats = list(map_columns(rows, {"completion": "n"}, "{n}"))
    for name in ("prompt", "completion"):
        assert [row[name][0]["content"] for row in chats] == typed


def test_nested_values_that_pandas_wrote(tmp_path):
    call = {"function": {"name": "f", "arguments": {"a": [1, -2], "b": [1.0, 2.5], "c": ["x", "y"]}}}
    row = {
        "messages": [{**message, "tool_calls": [call]} for message in CHAT],
        "chosen": {"from": "gpt", "value": "Y"},
        "history": [["a", "b"], ["c", "d"]],
        "reward_model": {"ground_truth": "72"},
        "extra_info": {"index": 0},
    }
    for frame in (pandas.DataFrame([row]), datasets.Dataset.from_list([row]).to_pandas()):
        frame.to_csv(tmp_path / "rows.csv")
        assert read(tmp_path / "rows.csv") == [row]
    texts = {
        "history": "[1] Rome fell.",
        "completion": '{"role": "cook", "content": "soup"}',
        "a": "{'b': 1}",
    }
    pandas.DataFrame([{"prompt": [CHAT[0] | {"name": float("nan")}], **texts}]).to_csv(tmp_path / "rows.csv")
    assert read(tmp_path / "rows.csv") == [{"prompt": [CHAT[0] | {"name": None}], **texts}]


@pytest.mark.parametrize(
    "names",
    [["word"], ["word", "opposite"], ["# id", "src", "tgt"], ["# of words", "the text"], ["#1 ID", "Q"]],
)
@pytest.mark.parametrize("delimiter", ",\t")
def test_the_first_line_of_a_clean_table_is_its_header(names, delimiter, save):
    lines = [["hot", "cold", "x"], ["question", "answer", "text"], ["1", "2", "3"]]
    rows = [dict(zip(names, line, strict=False)) for line in lines]
    assert read(save("rows.csv", table(rows, delimiter))) == rows


@pytest.mark.parametrize(
    ("title", "names"),
    [
        ("Export, March 2024", "q,a"),
        ("# Exported, today", "q,a"),
        ("数据导出", "问题,答案"),
        ("Survey results", "Your name?,How old?"),
    ],
)
def test_a_title_directly_above_any_header(title, names, save):
    assert read(save("rows.csv", f"{title}\n{names}\nx,y\n")) == [
        dict(zip(names.split(","), "xy", strict=True))
    ]


@pytest.mark.parametrize(
    ("name", "content", "cells"),
    [
        ("rows.csv", "\ufeffa,b\nx,y\n" * 2, [("x", "y")] * 2),
        ("rows.jsonl", '\ufeff{"a": "x", "b": "y"}\n' * 2, [("x", "y")] * 2),
        ("rows.csv", 'a | b\nx  | y\n"x | " | z\n', [("x", "y"), ("x | ", "z")]),
        ("rows.csv", "a , b\nx , y\n", [("x", "y")]),
        ("rows.csv", 'a,b\nx, "y, z"\n"x, ""y""", "y" z\n', [("x", "y, z"), ('x, "y"', ' "y" z')]),
        (
            "rows.tsv",
            'a\tb\n"Hi" he said\t "1"\n"x\ny"\t"2", "3"\n',
            [('"Hi" he said', ' "1"'), ("x\ny", '"2", "3"')],
        ),
    ],
)
def test_byte_order_marks_spaces_and_quotes_around_cells(name, content, cells, save):
    assert read(save(name, content)) == [{"a": a, "b": b} for a, b in cells]


def test_a_json_object_of_columns(save):
    rows = read(save("rows.json", '{"text": ["a", "b"], "label": [0, 1]}'))
    assert rows == [{"text": "a", "label": 0}, {"text": "b", "label": 1}]
    row = {"query": "q", "answers": [{"name": "f"}, {"name": "g"}], "more": [{"name": "f"}]}
    assert read(save("rows.jsonl", json.dumps(row))) == [row]


@pytest.mark.parametrize(
    ("used", "named", "silent"),
    [
        (["diary.txt", "notes_2023.txt", "notice_board.txt"], ["one.md", "__part/b.txt"], ["LICENSE"]),
        (["train/a.jsonl", "train/sub/b.jsonl"], ["train/sub/metrics.jsonl"], []),
        (["train.jsonl"], ["metadata.json", "stats.json", "notes.txt"], ["~$train.xlsx"]),
        (["a.json", "b.json"], ["run/metrics.jsonl"], []),
    ],
)
def test_a_folders_files_are_read_or_named(used, named, silent, save, tmp_path, caplog):
    for name in used + named + silent:
        save(name, '{"step": 1}' if name.startswith("run") else '{"n": 1}')
    assert len(read(tmp_path)) == len(used)
    for name in named:
        assert f"/{name.removesuffix('/b.txt').replace('run/metrics.jsonl', 'run')}" in caplog.text
    assert not any(name in caplog.text for name in used + silent)


@pytest.mark.parametrize("form", ["{}set", "{}Data", "data({})", "{}Set/a", "my{title}"])
def test_held_out_files_are_known_by_looser_names_next_to_a_train_file(form, save, tmp_path):
    for split in ("train", "test"):
        save(f"set/{form.format(split, title=split.title())}.txt", split)
    assert [read(tmp_path / "set", split) for split in ("train", "test")] == [
        [{"text": "train"}],
        [{"text": "test"}],
    ]
    assert read(save("other/HumanEval.txt", "a").parent) == [{"text": "a"}]


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("readme.md", SHORT_CARD),
        ("README.md", "<!-- A comment -->\n" + SHORT_CARD),
        ("README.md", SHORT_CARD.replace("---\nSome", "\nSome")),
        ("README.md", SHORT_CARD.replace("---", "--- ")),
    ],
)
def test_configs_are_found_in_a_card_that_the_hub_would_miss(name, card, save, tmp_path):
    for file, content in {name: card, "a.csv": CSV, "b.csv": CSV}.items():
        save(file, content)
    assert read(tmp_path) == ROWS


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
        ("rows.txt", "Hello".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("rows.csv", CSV + "One, two,3\n", "line 7: there are 3 cells, but the header has 2"),
        ("rows.csv", CSV + '"Open,3\nMore,4\n', "line 7: .*must end with one"),
        ("rows.csv", "a,a\n1,2\n", "two columns are called 'a'"),
        ("rows.jsonl", JSONL + '{"prompt": \n', "line 5: this is not valid JSON"),
        ("rows.jsonl", JSONL + "7\n", "line 5: each row must be an object"),
        ("rows.json", '\n[\n{"a": 1}\n{"a": 2}]', "line 4: this is not valid JSON"),
        ("rows.json", json.dumps(ROWS)[:-1], "line 1: this is not valid JSON"),
        ("rows.json", json.dumps({"train": ROWS, "test": ROWS}), r"several lists of rows \(train, test\)"),
        ("rows.csv", "prompt,\nOne, two\n", "line 2: a cell is in a column that has no name"),
        ("rows.csv", "text\nGood,1\nBad,0\n", "line 2: there are 2 cells, but the header has 1"),
        ("rows.csv", "Frage;Preis, netto\nWas?;1,5\n", "line 1: .* by commas or by semicolons.*sep=;"),
        ("rows.csv", 'text\n"Hi" she said\n', "line 2: .*must end with one"),
        ("rows.csv", CSV.encode("utf-32"), "line 1: this is not UTF-8"),
        ("rows.json", "[" * 100_000, "limit of 100 levels"),
        ("rows.jsonl", JSONL + '{"a":' * 101 + "1" + "}" * 101, "line 5: .*limit of 100 levels"),
        ("rows.csv", "prompt\n[{'role': 'us\n", "line 2: .*Write it with json.dumps"),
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


@pytest.mark.parametrize("block", [1, 7, 1 << 20])
def test_the_limit_is_on_a_row_and_not_on_a_list_of_them(block, save, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 100)
    monkeypatch.setattr(files, "BLOCK_BYTES", block)
    for document in (ROWS * 9, {"version": 1.25, "tags": ["a"], "data": ROWS * 9, "rows": 36}):
        assert read(save("rows.json", json.dumps(document))) == ROWS * 9
    long, chat = {"prompt": "a" * 200}, {"messages": CHAT * 9}
    for text in (json.dumps(long), json.dumps([long]), json.dumps({"data": [long]}), json.dumps(chat)):
        with pytest.raises(BurnishError, match=r"rows\.json, line 3: this row is longer than the limit"):
            read(save("rows.json", "\n\n" + text))


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("rows.json", '["', "a"),
        ("rows.json", "[[", '"' + "a" * 61 + '",'),
        ("rows.json", '{\n"data": [{"text": "', "a"),
        ("rows.csv", "text\n", "a"),
        ("rows.csv", 'text\n"', "a" * 63 + "\n"),
        ("rows.txt", "", "a"),
    ],
    ids=lambda value: value[:9],
)
def test_a_row_without_end_is_refused_once_the_limit_is_read(name, start, filler, save, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 10_000)
    monkeypatch.setattr(files, "BLOCK_BYTES", 1000)
    # Reading much further would reach the byte that is not text.
    path = save(name, (start + filler * (15_000 // len(filler))).encode() + b"\xff")
    with pytest.raises(BurnishError, match=r"16,777,216 characters|10,000 characters"):
        read(path)


def test_a_json_list_is_read_a_row_at_a_time(save):
    path = save("rows.json", json.dumps(ROWS * 20_000).encode()[:-1] + b"\xff")
    assert read(path, "train[:4]", streaming=True) == ROWS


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


CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: "parts/a*"}
  - {split: test, path: [parts/train-b.csv]}
- {config_name: other, data_dir: parts, data_files: train-b.csv}
---
Some rows.
"""


@pytest.mark.parametrize("saving", ["clean", "byte-order mark", "CRLF"])
def test_a_readme_assigns_files_to_splits(saving, save, tmp_path):
    save("README.md", SAVINGS[saving](CARD))
    save("parts/a.csv", CSV)
    save("parts/train-b.csv", table(ROWS[:1], ";"))
    assert read(tmp_path) == ROWS
    assert read(tmp_path, "test") == list(load_dataset(str(tmp_path), "other")) == ROWS[:1]
    assert read(tmp_path, "train[2:]+test") == ROWS[2:] + ROWS[:1]
    with pytest.raises(BurnishError, match=r"has no configuration 'main'.*default, other"):
        load_dataset(str(tmp_path), "main")
    save("README.md", CARD.replace("default", "first"))
    with pytest.raises(BurnishError, match="has several configurations"):
        read(tmp_path)
    save("README.md", CARD.replace("a*", "c*"))
    with pytest.raises(BurnishError, match="matches 'parts/c"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train.csv", "more.csv"], "more.csv is named for no split"),
        (["train/a.csv", "b.jsonl"], "b.jsonl is named for no split"),
        (["train.csv", "train_test.csv"], "is named for both train and test"),
        (["a.csv", "b.txt"], "b.txt may be either a note or more rows"),
        (["a.csv", "b.xlsx"], "Cannot read .*b.xlsx"),
        (["a.csv", "b.csv.zst"], "Cannot read .*b.csv.zst"),
    ],
)
def test_no_data_in_a_folder_is_dropped(names, message, save, tmp_path):
    for name in names:
        save(name, CSV)
    with pytest.raises(BurnishError, match=message):
        read(tmp_path)


def test_what_is_not_data_leaves_a_folder_as_it_is(save, tmp_path, caplog):
    for name in ("Train.csv", "Test/a.csv", "LICENSE.txt", "test.py", "out/metrics.jsonl", "rows.dat"):
        save(name, CSV)
    assert read(tmp_path) == read(tmp_path, "test") == ROWS
    assert "rows.dat" in caplog.text and "LICENSE" not in caplog.text


@pytest.mark.parametrize("streaming", [False, True])
def test_a_mixture_reads_files_in_the_same_way(streaming, save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("set/train.csv", "My prompts\n" + table(ROWS, ";"))
    save("set/test.csv", table(ROWS[:1]))
    save("numbers.jsonl", '{"prompt": 1.10, "answer": "x"}\n{"prompt": 2, "answer": 7}')
    entries = [
        {"path": "set"},
        {"path": "set/tr*.csv"},
        {"path": "csv", "data_dir": "set"},
        {"path": "csv", "data_files": "set/train.csv"},
        {"path": "set", "data_files": {"a": "train.csv", "b": "test.csv"}, "split": "a"},
        {"path": "numbers.jsonl"},
    ]
    numbers = [{"prompt": "1.10", "answer": "x"}, {"prompt": "2", "answer": "7"}]
    assert list(get_dataset(DatasetMixtureConfig(entries, streaming))["train"]) == ROWS * 5 + numbers


def test_a_mixture_takes_types_from_all_rows(save):
    calls = [[{"arguments": {"x": value}}] for value in (1, "one")]
    rows = [{"text": "a", "note": None, "calls": calls[0]}] * 1500 + [
        {"text": "b", "note": "007", "calls": calls[1]}
    ]
    file = save("rows.json", json.dumps(rows))
    assert list(get_dataset(DatasetMixtureConfig([{"path": str(file)}]))["train"]) == rows


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("sizes", [(1, 1), (2, 1)])
def test_a_mixture_keeps_each_tool_calls_own_arguments(sizes, streaming, save):
    arguments = iter([{"city": "7", "heat": 0.3}, {"x": [1, 2]}, {"city": 7}])
    parts = [[{"calls": [{"arguments": next(arguments)}], "id": 1} for _ in range(size)] for size in sizes]
    entries = [{"path": str(save(f"{at}.json", json.dumps(part)))} for at, part in enumerate(parts)]
    rows = get_dataset(DatasetMixtureConfig(entries, streaming))["train"]
    assert list(rows) == parts[0] + parts[1]
    assert [row["n"] for row in rows.map(lambda row: {"n": len(row["calls"])})] == [1] * sum(sizes)


def test_a_folder_that_datasets_saved(tmp_path):
    datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved", "test") == ROWS


@pytest.mark.parametrize("name", ["rows.jsonl", "data/rows.csv", "./data", "data/*.parquet"])
def test_a_missing_file_is_not_looked_up_on_the_hub(name, tmp_path, monkeypatch):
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


def test_a_number_in_a_text_column_trains_as_it_was_typed(save, model_folder, tmp_path):
    def losses(name, *answers):
        file = save(name, "".join(f'{{"prompt": "It is ", "answer": {answer}}}\n' for answer in answers))
        flags = (
            f"--model_name_or_path {model_folder()} --dataset_name {file} --output_dir {file}.out --use_cpu"
        )
        assert (
            main(["sft", *flags.split(), "--dataset_columns", "completion=answer", "--max_steps", "1"]) == 0
        )
        return [entry.get("train_loss") for entry in runs.results(tmp_path / f"{name}.out")]

    numbers = losses("a.jsonl", "1.10", "42")
    assert numbers == losses("b.jsonl", '"1.10"', '"42"') != losses("c.jsonl", '"1.1"', '"42"')
