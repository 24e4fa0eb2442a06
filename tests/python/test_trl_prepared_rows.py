"""The prepared rows and padded batches of KTO, ORPO and CPO, and those of SFT with images."""

import datasets
import peer
import pytest
import runs
import tiny
import torch
import vision

import burnish
from burnish import BurnishError

LABELLED = [
    {"prompt": text, "completion": " Yes." + "!" * at, "label": at % 3 == 0, "id": at}
    for at, text in enumerate(tiny.SENTENCES)
]


@pytest.mark.parametrize(
    ("kind", "rows"), [("KTO", LABELLED), ("KTO", runs.PAIRS), ("ORPO", runs.PAIRS), ("CPO", runs.PAIRS)]
)
def test_rows_and_batches_equal_trls_and_train_as_the_given_rows(
    kind, rows, model_folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    rows = datasets.Dataset.from_list(rows)
    ours = runs.trainer(kind, model_folder(), tmp_path, train_dataset=rows, eval_dataset=rows)
    size = ours.args.per_device_train_batch_size
    args = peer.of_trl(kind, "Config")(
        tmp_path / "theirs", use_cpu=True, bf16=False, per_device_train_batch_size=size
    )
    theirs = peer.of_trl(kind, "Trainer")(
        model_folder(), args=args, train_dataset=rows, eval_dataset=rows, processing_class=tiny.tokenizer()
    )
    shown, expected = ours.train_dataset, theirs.train_dataset
    names = {*shown.column_names} - {"completion"}  # TRL adds EOS to that text.
    assert {name for name in expected.column_names if "_" in name} <= names
    for name in names & {*expected.column_names}:
        assert ours.eval_dataset[:][name] == theirs.eval_dataset[:][name], name
        assert shown[:][name] == expected[:][name], name
    found, wanted = ours.data_collator(list(shown)), theirs.data_collator(list(expected))
    assert len(found) >= 4 and all(torch.equal(found[name], wanted[name]) for name in found)
    again = runs.trained(kind, model_folder(), tmp_path / "again", train_dataset=list(shown))
    ours.train()
    assert not runs.changed(runs.weights(ours), runs.weights(again))


def test_ktos_loader_keeps_each_rows_own_columns_and_edited_labels_are_used(model_folder, tmp_path):
    rows = datasets.Dataset.from_list(LABELLED)
    run = runs.trainer("KTO", model_folder(), tmp_path, train_dataset=rows)
    loaded = run.get_train_dataloader().dataset
    assert [loaded[at] for at in range(len(rows))] == list(run.train_dataset)
    run.train_dataset = edited = run.train_dataset.map(lambda row: {"label": not row["label"]})
    assert list(run.train_dataset) == list(edited)
    run.train()
    flipped = [row | {"label": not row["label"]} for row in LABELLED]
    expected = runs.trained("KTO", model_folder(), tmp_path / "flipped", train_dataset=flipped)
    assert not runs.changed(runs.weights(expected), runs.weights(run))


def test_kto_estimates_kl_from_the_completions_that_its_rows_show(model_folder, tmp_path):
    rows = datasets.Dataset.from_list(LABELLED[:4])
    given = {"train_dataset": rows, "eval_dataset": rows, "ref_model": model_folder(seed=1)}
    run = runs.trainer("KTO", model_folder(), tmp_path, **given)
    prompt = run.eval_dataset[0]["prompt_ids"]
    policy, reference = (tiny.logits(each, prompt)[-1].log_softmax(-1) for each in (run.model, run.ref_model))
    ratio, token = (policy - reference).max(0)
    edited = run.eval_dataset.map(lambda _: {"prompt_ids": prompt, "KL_completion_ids": [int(token)]})
    assert run.evaluate(edited)["eval_kl"] == pytest.approx(float(ratio), rel=1e-4)


def test_kto_shows_a_stream_and_gives_compute_metrics_the_logits(model_folder, tmp_path):
    stream, seen = datasets.Dataset.from_list(LABELLED).to_iterable_dataset(), []
    given = {"train_dataset": stream, "eval_dataset": {"a": stream}}
    run = runs.trainer(
        "KTO", model_folder(), tmp_path, compute_metrics=lambda both: seen.append(both) or {"one": 1}, **given
    )
    first = next(iter(run.eval_dataset["a"]))
    assert first == next(iter(run.train_dataset)) and run.evaluate()["eval_a_one"] == 1
    ids = first["prompt_ids"] + first["completion_ids"]
    torch.testing.assert_close(
        torch.tensor(seen[0].predictions[0, : len(ids)]), tiny.logits(run.model, ids), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("kind", ["ORPO", "CPO"])
def test_predictions_of_a_pair_are_the_chosen_and_then_the_rejected(kind, model_folder, tmp_path):
    rows = datasets.Dataset.from_list(runs.PAIRS[:2])
    run = runs.trainer(
        kind, model_folder(), tmp_path, train_dataset=rows, compute_metrics=lambda _: {"one": 1}
    )
    logits, labels, metrics = run.predict(rows)
    assert metrics["test_one"] == run.evaluate(rows)["eval_one"] == 1
    sides = [(side, row) for side in ("chosen", "rejected") for row in run.train_dataset]
    for found, found_labels, (side, row) in zip(logits, labels, sides, strict=True):
        ids = row[f"{side}_input_ids"]
        assert found_labels.tolist() == row[f"{side}_labels"] + [-100] * (len(found) - len(ids))
        expected = tiny.logits(run.model, ids)
        torch.testing.assert_close(torch.tensor(found[: len(ids)]), expected, rtol=1e-4, atol=1e-4)


def test_labels_of_a_pair_that_the_loss_cannot_follow_are_refused(model_folder, tmp_path):
    row = {"chosen_input_ids": [5, 6, 7], "rejected_input_ids": [5, 8, 9]}
    row |= {"chosen_labels": [-100, 6, 7], "rejected_labels": [-100, 8, -100]}
    with pytest.raises(BurnishError, match="needs `chosen_labels` and `rejected_labels`"):
        runs.trainer("CPO", model_folder(), tmp_path, train_dataset=[row])


@pytest.mark.parametrize("name", vision.FAMILIES)
def test_a_padded_batch_with_images_has_the_engines_loss(name, tmp_path):
    rows = vision.rows("SFT")
    rows[1]["images"] = []
    options = {"max_length": None, "max_steps": 1}
    run = runs.trainer(
        "SFT", vision.save(name, tmp_path / "model"), tmp_path / "run", options, train_dataset=rows
    )
    expected = pytest.approx(run.evaluate(rows)["eval_loss"], rel=1e-4)
    for batch in (run.data_collator(rows), next(iter(run.get_train_dataloader()))):
        assert run.compute_loss(run.model, batch).item() == expected
    run.args.label_smoothing_factor = 1e-9  # This makes training use the padded batches.
    assert run.train().training_loss == expected


@pytest.mark.parametrize("where", ["train_dataset", "eval_dataset"])
@pytest.mark.parametrize("kind", ["DPO", "KTO"])
def test_precomputing_for_a_stream_is_refused_by_the_constructor(kind, where, model_folder, tmp_path):
    stream = datasets.Dataset.from_list(runs.PAIRS).to_iterable_dataset()
    with pytest.raises(BurnishError, match=r"precompute_ref_log_probs .* any other stream"):
        runs.trainer(kind, model_folder(), tmp_path, {"precompute_ref_log_probs": True}, **{where: stream})


def test_a_dataset_of_the_wrong_type_is_also_a_type_error(model_folder, tmp_path):
    with pytest.raises(TypeError, match="Pass one split") as raised:
        runs.trainer("SFT", model_folder(), tmp_path, train_dataset={"train": runs.TEXTS})
    assert isinstance(raised.value, burnish.BurnishError)


def test_kto_refuses_an_empty_dataset(model_folder, tmp_path):
    with pytest.raises(BurnishError, match="has no rows"):
        runs.trainer("KTO", model_folder(), tmp_path, train_dataset=datasets.Dataset.from_list([]))
