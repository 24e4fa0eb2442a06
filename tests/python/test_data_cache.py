"""Tokenising in workers, or reading the cache, gives exactly what tokenising in one process gives."""

import copy
import itertools
import json
import multiprocessing
import os
import random
from datetime import datetime

import datasets
import pytest
import runs
import tiny
import torch
import vision
from tokenizers import normalizers

from burnish import BurnishError, DPOConfig, GRPOConfig, RewardConfig, SFTConfig, data
from burnish.data import derived, disk_cache, encoder, sources
from burnish.data.cache import RecordFile
from burnish.data.cache_keys import content_hash
from burnish.data.cells import TypedFloat
from burnish.data.images import ImageStore
from burnish.models.tokens import tokenizer_of
from burnish.rewards import Scorer

COUNT = 70
DATED = "{{ strftime_now('%d %b') }}" + tiny.CHAT_TEMPLATE


def make_rows(seed=0):
    draw, words = random.Random(seed), " ".join(tiny.SENTENCES).split()

    def turn(role):
        return [{"role": role, "content": " ".join(draw.choices(words, k=draw.randint(1, 12)))}]

    columns = {"prompt": "user", **dict.fromkeys(("completion", "chosen", "rejected"), "assistant")}
    return [
        {name: turn(role) for name, role in columns.items()} | {"answer": draw.choice(["7", ""])}
        for _ in range(COUNT)
    ]


ROWS = make_rows()


def prompt_dataset(rows, tokenizer, args, reward=lambda answer, **_: 0, **options):
    return data.PromptDataset(rows, tokenizer, args, Scorer(reward, tokenizer, args), **options)


def running_workers():
    """Leaves out the ranks that other tests keep running, which come from a fork server."""
    return [each for each in multiprocessing.active_children() if type(each).__name__ != "ForkServerProcess"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The cache's folder. Small datasets are treated as large ones."""
    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path / "cache"))
    for module, name in [(encoder, "LARGE_ROWS"), (derived, "LARGE_ROWS"), (sources, "CACHED_BYTES")]:
        monkeypatch.setattr(module, name, 20)
    monkeypatch.setattr(encoder, "BATCH_ROWS", 5)
    monkeypatch.setattr(encoder, "available_cores", lambda: 1)
    return tmp_path / "cache"


@pytest.fixture
def workers(cache, monkeypatch):
    monkeypatch.setattr(encoder, "available_cores", lambda: 2)


@pytest.fixture
def formatted(monkeypatch):
    """A list that gets each row that this process tokenises."""
    rows, refuse = [], encoder.refuse_columns
    monkeypatch.setattr(encoder, "refuse_columns", lambda row, kind: refuse(row, kind) or rows.append(row))
    return rows


def contents(dataset):
    return (
        dataset.fingerprint(),
        dataset.fetch(list(range(dataset.size()))),
        getattr(dataset, "columns", None),
    )


def plainly(build):
    """What a small dataset's path gives, which has no workers and no cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BURNISH_CACHE", "off")
        patch.setattr(encoder, "LARGE_ROWS", 10**9)
        return contents(build())


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize(
    ("prepare", "args", "form"),
    [
        (data.sft_dataset, SFTConfig(max_length=40, shuffle_dataset=True), list),
        (data.sft_dataset, SFTConfig(max_length=60, packing=True, shuffle_dataset=True), iter),
        (data.sft_dataset, SFTConfig(assistant_only_loss=True), datasets.Dataset.from_list),
        (
            data.preference_dataset,
            DPOConfig(max_length=40),
            lambda rows: datasets.Dataset.from_list(rows).shuffle(1),
        ),
        (
            data.reward_dataset,
            RewardConfig(max_length=60),
            lambda rows: data.map_columns(rows, {"a": "answer"}),
        ),
        (prompt_dataset, GRPOConfig(max_prompt_length=30), list),
    ],
)
def test_workers_and_the_cache_give_the_same_tokens_and_notices(
    prepare, args, form, workers, formatted, caplog
):
    def build():
        caplog.clear()
        formatted.clear()
        return prepare(form(copy.deepcopy(ROWS)), tiny.tokenizer(), args)

    expected, notices, generator = plainly(build), list(caplog.messages), torch.get_rng_state()
    for tokenised_here in (encoder.SAMPLE_ROWS, 0):
        dataset = build()
        assert (len(formatted), caplog.messages) == (tokenised_here, notices)
        assert contents(dataset) == expected
    assert torch.get_rng_state().equal(generator) and not running_workers()


def test_no_change_is_answered_from_the_cache_of_another():
    def with_last(**cells):
        return {"rows": [*ROWS[:-1], ROWS[-1] | cells]}

    def on_tokenizer(name, value, of=lambda tokenizer: tokenizer):
        return {"edit": lambda tokenizer: setattr(of(tokenizer), name, value)}

    def build(rows=ROWS, edit=id, now=datetime(2030, 1, 2), formatting_func=None, **options):
        tokenizer = tiny.tokenizer()
        edit(tokenizer)
        return data.sft_dataset(rows, tokenizer, SFTConfig(**options), formatting_func, now=now)

    texts = [{"prompt": "Say", "completion": TypedFloat("1.10")}] * COUNT
    own_template = with_last(chat_template_kwargs={"chat_template": DATED})
    packed = {"packing": True, "max_length": 50}
    changes = [
        {},
        with_last(completion=ROWS[0]["chosen"]),
        with_last(system="Be brief."),
        {"rows": ROWS[::-1]},
        {"rows": texts},
        {"rows": [row | {"completion": 1.1} for row in texts]},
        {"rows": texts} | on_tokenizer("eos_token", tiny.START),
        *(
            {"rows": datasets.Dataset.from_list(ROWS).shuffle(seed, new_fingerprint="same")}
            for seed in (1, 2)
        ),
        *({"rows": data.map_columns(ROWS, {"completion": side})} for side in ("chosen", "rejected")),
        *(
            {"rows": data.map_columns(ROWS, {}, form)}
            for form in ("A {answer}{prompt}", "B {answer}{prompt}")
        ),
        *({"rows": sources.pick_split({"a": ROWS}, split, "")} for split in ("a[1:]", "a[:-1]", "a+a")),
        {"max_length": 40},
        {"max_length": 40, "truncation_mode": "keep_end"},
        {"completion_only_loss": False},
        {"dataset_text_field": "chosen"},
        {"dataset_text_field": "chosen", "assistant_only_loss": True},
        packed,
        packed | {"max_length": 51},
        packed | {"packing_strategy": "wrapped"},
        packed | {"packing_strategy": "bfd_split"},
        *(packed | {"shuffle_dataset": True, "seed": seed} for seed in (1, 2)),
        {"edit": lambda tokenizer: tokenizer.add_tokens(["grass"])},
        on_tokenizer("split_special_tokens", True),
        on_tokenizer("normalizer", normalizers.Lowercase(), lambda tokenizer: tokenizer.backend_tokenizer),
        on_tokenizer("chat_template", "Hello." + tiny.CHAT_TEMPLATE),
        *(on_tokenizer("chat_template", DATED) | {"now": datetime(2030, 1, day)} for day in (2, 3)),
        *(own_template | {"now": datetime(2030, 1, day)} for day in (2, 3)),
        *(
            {"formatting_func": lambda row, end=end: row["answer"] + end, "completion_only_loss": False}
            for end in "ab"
        ),
    ]
    expected = [plainly(lambda change=change: build(**change)) for change in changes]
    assert len({str(each) for each in expected}) == len(changes)
    for change, wanted in [*zip(changes, expected, strict=True)] * 2:
        assert contents(build(**change)) == wanted, change


def test_what_leaves_the_tokens_alone_keeps_the_cache(formatted, tmp_path):
    for at, args in enumerate([SFTConfig(), SFTConfig(learning_rate=1, seed=1, max_steps=9)]):
        tokenizer = tiny.tokenizer()
        tokenizer.chat_template, tokenizer.name_or_path = DATED, f"folder-{at}"
        rows = data.load_dataset(write_rows(tmp_path / f"rows-{at}.jsonl", ROWS))
        data.sft_dataset(rows, tokenizer, args, now=datetime(2030, 1, 2, at))
    assert len(formatted) == COUNT


def test_a_shorter_context_or_another_reward_is_checked_again(tokenizer, caplog):
    data.sft_dataset(ROWS, tokenizer, SFTConfig(), context_length=512)
    with pytest.raises(BurnishError, match="longer than the model's 20 positions"):
        data.sft_dataset(ROWS, tokenizer, SFTConfig(), context_length=20)
    prompt_dataset(ROWS, tokenizer, GRPOConfig(), runs.even)
    assert not caplog.messages
    prompt_dataset(ROWS, tokenizer, GRPOConfig())
    assert "`answer` is empty" in caplog.text


def test_an_encoder_cannot_read_an_option_that_the_key_lacks():
    with pytest.raises(LookupError, match="ENCODER_OPTIONS"):
        getattr(encoder.EncoderOptions(SFTConfig()), "seed", None)


def test_what_cannot_be_hashed_is_not_cached(cache):
    def build(rows=ROWS, **attributes):
        tokenizer = tiny.tokenizer()
        tokenizer.backend_tokenizer.model.dropout = attributes.pop("dropout", None)
        vars(tokenizer).update(attributes)
        data.sft_dataset(rows, tokenizer, SFTConfig())

    build([row | {"judge": object()} for row in ROWS])
    build(datasets.Dataset.from_list(ROWS).with_transform(lambda batch: batch))
    build(dropout=0.5)
    build(chat_template="{{ ['a', 'b'] | random }}" + tiny.CHAT_TEMPLATE)
    build(apply_chat_template=lambda *given, **named: tiny.tokenizer().apply_chat_template(*given, **named))
    assert not list(cache.glob("*"))


def test_equal_values_hash_alike_and_others_differ():
    values = [
        1,
        1.0,
        True,
        "1",
        b"1",
        [1],
        (1,),
        {"1": 1},
        TypedFloat("1.00"),
        ["TypedFloat", "1.00", 0],
        None,
    ]
    assert len({content_hash(value) for value in values} - {None}) == len(values)
    assert content_hash([ROWS[0]] * 2) == content_hash(json.loads(json.dumps([ROWS[0]] * 2)))
    assert content_hash([len]) is None


def test_formatting_func_is_called_here_once_a_row_in_order(workers, tokenizer):
    def build():
        numbers = itertools.count()
        return data.sft_dataset(
            ROWS, tokenizer, SFTConfig(completion_only_loss=False), lambda _: str(next(numbers))
        )

    assert contents(build()) == plainly(build)


def test_the_first_bad_row_is_named_and_nothing_is_cached(workers, cache, tokenizer):
    rows = [row | {"completion": None} if at in (41, 60) else row for at, row in enumerate(ROWS)]
    with pytest.raises(BurnishError, match="Row 42 of the dataset has an empty `completion`"):
        data.sft_dataset(rows, tokenizer, SFTConfig())
    assert not list(cache.glob("*")) and not running_workers()


def test_an_image_that_a_worker_meets_is_stored_here_and_not_cached(workers, cache, tmp_path):
    vision.rows("SFT")[0]["images"][0].save(tmp_path / "image.png")
    rows = [row | {"image": str(tmp_path / "image.png") if at == 50 else None} for at, row in enumerate(ROWS)]
    model, processor = vision.build("llava")

    def build():
        stores.append(ImageStore(processor, config=model.config))
        return data.sft_dataset(rows, tokenizer_of(processor), SFTConfig(), images=stores[-1])

    stores = []
    assert contents(build()) == plainly(build)
    assert stores[0].is_used and not list(cache.glob("*"))


def test_a_file_is_known_by_its_bytes(tmp_path, monkeypatch):
    path, reads, read = tmp_path / "rows.jsonl", [], sources.READERS[".jsonl"]
    changed = json.loads(json.dumps(ROWS).replace('"7"', '"8"'))

    def read_while_written(file):
        reads.append(write_rows(file, changed) if not reads else file)
        return read(file)

    monkeypatch.setitem(sources.READERS, ".jsonl", read_while_written)
    assert list(data.load_dataset(write_rows(path, ROWS))) == changed
    for rows in (ROWS, changed, ROWS):
        write_rows(path, rows)
        os.utime(path, (0, 0))
        assert list(data.load_dataset(str(path))) == rows
    assert len(reads) == 3


def test_a_damaged_entry_is_built_again(cache, tokenizer):
    expected, draw = contents(data.sft_dataset(ROWS, tokenizer, SFTConfig())), random.Random(0)
    [path] = cache.iterdir()
    whole = path.read_bytes()
    for at in (0, len(whole) - 1, len(whole) - 9, *draw.sample(range(len(whole)), 3)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert contents(data.sft_dataset(ROWS, tokenizer, SFTConfig())) == expected
            assert path.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_a_notice(cache, tokenizer, caplog):
    cache.write_text("a file")
    assert data.sft_dataset(ROWS, tokenizer, SFTConfig()).size() == COUNT
    assert "cannot be cached" in caplog.text and cache.read_text() == "a file"


def records_of(text):
    records = RecordFile()
    records.append(text)
    return records


def test_only_the_least_recently_used_entries_are_removed(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 3500)
    cache.mkdir()
    (cache / "mine.records").write_bytes(bytes(9000))
    for letter in "abc":
        disk_cache.cached(letter * 64, lambda: records_of(bytes(1000)))
        os.utime(cache / f"{letter * 64}.records", (ord(letter),) * 2)
    assert disk_cache.cached("a" * 64, None)[0] == bytes(1000)
    disk_cache.cached("d" * 64, lambda: records_of(bytes(1000)))
    assert sorted(path.name[0] for path in cache.iterdir()) == ["a", "c", "d", "m"]


def test_one_process_builds_while_another_waits(monkeypatch):
    context = multiprocessing.get_context("fork")
    building, waiting, task = context.Event(), context.Event(), disk_cache.task

    def build():
        building.set()
        assert waiting.wait(60)
        return records_of(b"theirs")

    other = context.Process(target=disk_cache.cached, args=("a" * 64, build))
    other.start()
    assert building.wait(60)
    monkeypatch.setattr(disk_cache, "task", lambda title: waiting.set() or task(title))
    assert disk_cache.cached("a" * 64, lambda: records_of(b"ours"))[0] == b"theirs"
    other.join()


def test_a_run_resumes_from_the_cache_exactly(model_folder, tmp_path, formatted):
    def run(folder, **options):
        options |= {"max_steps": 3, "save_strategy": "steps", "save_steps": 2}
        return runs.weights(
            runs.trained("SFT", model_folder(), tmp_path / folder, options, train_dataset=ROWS)
        )

    whole = run("whole")
    assert not runs.changed(whole, run("rest", resume_from_checkpoint=str(tmp_path / "whole/checkpoint-2")))
    assert len(formatted) == COUNT
