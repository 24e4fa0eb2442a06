"""On the same completions, distillation gives TRL's gradients, weights and logs."""

import json
from pathlib import Path

import datasets
import multi_rank
import peer
import pytest
import runs
import tiny
import traces
import trl

import burnish
from burnish import BurnishError
from burnish.rewards import DatasetRewards

OPTIONS = traces.OPTIONS | {
    "max_completion_length": 8,
    "train_sampling_strategy": "sequential",
    "shuffle_dataset": False,
}


def teacher(family="qwen3", seed=1, **overrides):
    return tiny.model(family, seed, hidden_size=48, **overrides)


def ours(folder, options, student="llama", teachers=teacher, rows=runs.PROMPTS, **arguments):
    settings = traces.settings("SFT", OPTIONS | {"overwrite_output_dir": True} | options)
    args = burnish.DistillationConfig(output_dir=str(folder), **settings)
    student = student if "/" in student else traces.policy(student)
    return burnish.DistillationTrainer(
        student, teachers(), args, rows, processing_class=tiny.tokenizer(), **arguments
    )


def compare(folder, monkeypatch, options, split=None, student="llama", teachers=teacher, rows=runs.PROMPTS):
    completions, score = [], DatasetRewards.rewards
    monkeypatch.setattr(
        DatasetRewards, "rewards", lambda *given: (completions.append(given[2]), score(*given))[1]
    )
    run = ours(folder / "ours", options | (split or {}), student, teachers, rows)
    found = traces.Trace().follow(run, run.engine_model.parameters, run.engine_model.gradients)

    args = trl.DistillationConfig(
        str(folder / "theirs"), gradient_checkpointing=False, use_cpu=True, **OPTIONS | options
    )
    other = trl.DistillationTrainer(
        traces.policy(student),
        teachers(),
        args,
        datasets.Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
    )
    other._generate_single_turn = lambda *_, **__: completions.pop(0)
    weights = dict(other.model.named_parameters())
    gradients = peer._watch_gradients(weights)
    expected = traces.Trace().follow(other, lambda: weights, lambda: gradients)
    traces.assert_same(found, expected, peer.POOLED if "gradient_accumulation_steps" in options else ())
    return found


@pytest.mark.every_device
@traces.cases("split", whole={}, in_pieces={"micro_batch_tokens": 12})
@traces.cases(
    "options",
    reverse_kl={},
    colder_sampling={"generation_kwargs": {"temperature": 0.5}},
    forward_kl={"beta": 0.0, "temperature": 0.7},
    jensen_shannon={"beta": 0.3, "temperature": 1.5, "gradient_accumulation_steps": 2},
)
def test_it_equals_trl(options, split, tmp_path, monkeypatch):
    compare(tmp_path, monkeypatch, options, split)


@traces.cases(
    "student, family",
    capped_logits=("gemma3_text", "granite"),
    scaled_logits=("granite", "gemma3_text"),
    general_path=("phi", "gemma2"),
)
def test_other_heads(student, family, tmp_path, monkeypatch):
    compare(tmp_path, monkeypatch, {"beta": 0.5}, student=student, teachers=lambda: teacher(family))


def test_a_row_chooses_its_teacher(tmp_path, monkeypatch):
    rows = [row | {"teacher_id": "ab"[at % 3 == 0]} for at, row in enumerate(runs.PROMPTS)]
    found = compare(
        tmp_path, monkeypatch, {}, teachers=lambda: {"a": teacher(), "b": teacher("llama", 2)}, rows=rows
    )
    assert all(0 < share < 1 for share in found.logged("teacher/b/token_frac"))
    with pytest.raises(BurnishError, match=r"has 'b' in `teacher_id`, but the teachers are \['a'\]"):
        ours(tmp_path, {}, teachers=lambda: {"a": teacher()}, rows=rows)


def on_ranks(student, wise, folder, layout):
    options = layout | {"per_device_train_batch_size": 2 if "fsdp" in layout else 4, "beta": 0.5}
    run = ours(folder, options, student, lambda: wise)
    start = multi_rank.weights(run)
    run.train()
    return multi_rank.Outcome(run.state.log_history, traces.moved(start, multi_rank.weights(run)), [])


@traces.cases("layout", sharded={"fsdp": "full_shard"}, pipelined={"pipeline_parallel_degree": 2})
def test_two_ranks_equal_one(layout, launch, deep_folder, tmp_path):
    models = deep_folder("llama"), deep_folder("qwen2")
    found = launch(2).run(on_ranks, *models, str(tmp_path / "ranks"), layout)[0]
    multi_rank.assert_same(found, on_ranks(*models, tmp_path / "alone", {}))


def test_an_adapter_learns_evaluates_and_resumes(model_folder, tmp_path):
    options = {"max_steps": 12, "save_strategy": "steps", "save_steps": 6, "adam_epsilon": 1e-8}

    def make(name):
        return ours(
            tmp_path / name, options, model_folder(), peft_config=runs.LORA, eval_dataset=runs.PROMPTS
        )

    whole, resumed = make("whole"), make("resumed")
    before = whole.evaluate()["eval_loss"]
    whole.train()
    assert whole.evaluate()["eval_loss"] < before
    resumed.train(tmp_path / "whole/checkpoint-6")
    assert not runs.changed(runs.weights(whole), runs.weights(resumed))


@traces.cases(
    "options, teachers, message",
    no_teacher=({}, lambda: None, "Give the teacher once"),
    other_vocabulary=({}, lambda: teacher(vocab_size=400), "The teacher"),
    beta=({"beta": 2.0}, teacher, "beta"),
    rewards=({"reward_weights": [1.0]}, teacher, "does not use rewards in distillation"),
)
def test_mistakes_are_named(options, teachers, message, tmp_path):
    with pytest.raises(BurnishError, match=message):
        ours(tmp_path, options, teachers=teachers)


def test_a_teacher_with_another_tokenizer_is_refused(model_folder, tmp_path):
    folder = Path(tiny.save(teacher(), tmp_path / "teacher"))
    values = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = values["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(values))
    with pytest.raises(BurnishError, match="another tokenizer"):
        ours(tmp_path, {}, teachers=lambda: str(folder))


def test_a_run_resumes_only_with_its_teachers(model_folder, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 1}
    ours(tmp_path / "run", options, model_folder()).train()
    other = ours(tmp_path / "other", options, model_folder(), lambda: teacher(seed=2))
    with pytest.raises(BurnishError, match="teacher"):
        other.train(tmp_path / "run/checkpoint-1")


def test_a_command_line_names_several_teachers_in_json():
    assert burnish.DistillationConfig(teacher_model_name_or_path='{"a": "b"}').teacher_model_name_or_path == {
        "a": "b"
    }


def test_a_callback_can_edit_a_loaded_teacher(tmp_path):
    teacher = tiny.model(seed=1)
    run = runs.trainer(
        "Distillation", tiny.model(), tmp_path, teacher_model=teacher, processing_class=tiny.tokenizer()
    )
    run.add_callback(runs.at("step_end", 1, lambda: teacher.load_state_dict(run.model.state_dict())))
    run.train()
    first, second = (entry["loss"] for entry in run.state.log_history[:2])
    assert first > 0.1 and abs(second) < 1e-5
