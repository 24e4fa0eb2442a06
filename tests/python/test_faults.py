"""A run that cannot continue saves what it has and says why, and one that learns nothing says so."""

import math
import time

import children
import pytest
import runs

from burnish import BurnishError, _engine

SAVING = {"max_steps": 4, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}


@pytest.mark.parametrize("kind", ["GRPO", "RLOO", "PPO", "PRIME"])
def test_a_reward_that_throws_ends_with_a_checkpoint_that_resumes(kind, model_folder, tmp_path):
    def fragile(completion_ids, trainer_state, **_):
        if faults and trainer_state.global_step == 2:
            raise faults.pop()
        return runs.even(completion_ids)

    faults = [KeyError("no answer")]
    run = runs.trainer(kind, model_folder(), tmp_path / "a", {"max_steps": 4}, reward_funcs=fragile)
    with pytest.raises(BurnishError) as error:
        run.train()
    for part in ("row", "raise faults.pop()", "no answer", f"Step 2 is saved in {tmp_path}/a/checkpoint-2"):
        assert part in str(error.value)
    run.train(True)
    whole = runs.trained(kind, model_folder(), tmp_path / "b", {"max_steps": 4}, reward_funcs=fragile)
    assert not runs.changed(runs.weights(whole), runs.weights(run))
    assert runs.results(tmp_path / "a") == runs.results(tmp_path / "b")


def test_a_reward_that_takes_too_long_ends_with_a_checkpoint(model_folder, tmp_path):
    def slow(completion_ids, trainer_state, **_):
        time.sleep(5 * trainer_state.global_step)
        return runs.even(completion_ids)

    with pytest.raises(BurnishError, match=r"(?s)reward_timeout.*Step 1 is saved"):
        runs.trained("GRPO", model_folder(), tmp_path, {"reward_timeout": 0.5}, reward_funcs=slow)


def test_a_failure_to_save_does_not_hide_the_first_error(model_folder, tmp_path):
    def fail():
        (tmp_path / ".checkpoint-1.partial").touch()
        raise ZeroDivisionError("the first error")

    with pytest.raises(ZeroDivisionError, match=r"the first error\nStep 1 could not be saved"):
        runs.trained("SFT", model_folder(), tmp_path, callbacks=[runs.at("step_end", 1, fail)])


def test_a_failed_background_save_does_not_hide_the_first_error(model_folder, tmp_path, monkeypatch):
    def fail():
        raise ZeroDivisionError("the first error")

    run = runs.trainer("SFT", model_folder(), tmp_path, SAVING, train_dataset=runs.TEXTS[:4])
    run.add_callback(runs.at("epoch_end", 1, fail))
    monkeypatch.setattr(
        run.processing_class, "save_pretrained", lambda folder: (folder / "model.safetensors").mkdir()
    )
    with pytest.raises(ZeroDivisionError, match=r"(?s)the first error.*checkpoint-1 could not be saved"):
        run.train()


def corrupting_gradients(run, steps):
    """Makes the gradient of each of these steps not finite."""
    weight = run.model.get_parameter("model.norm.weight")
    for step in steps:
        run.add_callback(runs.at("pre_optimizer_step", step - 1, lambda: weight.grad.fill_(math.nan)))
    return run


def test_a_step_that_is_not_finite_is_skipped_and_counted(model_folder, tmp_path, caplog):
    run = corrupting_gradients(runs.trainer("SFT", model_folder(), tmp_path, {"max_steps": 5}), [2, 4])
    run.train()
    assert [entry.get("skipped_steps") for entry in runs.results(tmp_path)[:5]] == [None, 1, 1, 2, 2]
    assert all(weight.isfinite().all() for weight in runs.weights(run).values())
    assert caplog.text.count("not finite") == 1


def test_several_non_finite_steps_in_a_row_stop_the_run_with_its_last_good_weights(model_folder, tmp_path):
    options = {"max_steps": 9, "lr_scheduler_type": "constant"}
    with pytest.raises(ValueError, match=r"(?s)5 steps in a row.*Step 7 is saved"):
        corrupting_gradients(runs.trainer("SFT", model_folder(), tmp_path, options), range(3, 10)).train()
    good = runs.trained("SFT", model_folder(), tmp_path / "good", options | {"max_steps": 2})
    assert not runs.changed(
        runs.weights(good), runs.weights(runs.trainer("SFT", tmp_path / "checkpoint-7", tmp_path))
    )


def _fill_the_disk(pipe, model, folder, room):
    """From step 3 on no file may grow past `room` bytes."""
    run = runs.trainer("SFT", model, folder, SAVING)
    run.add_callback(
        runs.at("step_end", 3, lambda: (run.engine.finish_saving(), children.limit_file_size(room)))
    )
    try:
        run.train()
    except (BurnishError, _engine.Error) as error:
        pipe.send(str(error))
    except Exception as error:
        pipe.send(f"An unexpected {type(error)}")


@pytest.mark.parametrize(
    ("room", "file"), [(1000, "metrics.jsonl"), (4000, "checkpoint-3"), (50_000, "model.safetensors")]
)
def test_a_full_disk_is_one_message_and_leaves_the_last_checkpoint_intact(room, file, model_folder, tmp_path):
    message = children.answer(_fill_the_disk, model_folder(), tmp_path, room)
    assert file in message and "earlier checkpoints are" in message
    assert message.count("File too large") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-2", "metrics.jsonl", "run.json"]
    assert [entry["step"] for entry in runs.results(tmp_path)][:2] == [1, 2]
    runs.trainer("SFT", model_folder(), tmp_path, SAVING).train(True)
    assert [entry["step"] for entry in runs.results(tmp_path)] == [1, 2, 3, 4, 4]


def test_a_model_that_cannot_fit_is_refused_at_the_start(model_folder, tmp_path):
    with pytest.raises(ValueError, match=r"(?s)weights.*optimizer.*LoRA"):
        runs.trainer("SFT", model_folder(), tmp_path, {"memory_budget": 100_000})


@pytest.mark.parametrize(("kind", "options", "equal"), [("GRPO", {}, 1), ("PPO", {"num_generations": 1}, 0)])
def test_completions_all_cut_off_and_rewards_all_equal_warn_once(
    kind, options, equal, model_folder, tmp_path, caplog
):
    def same(completions, **_):
        return [1.0] * len(completions)

    runs.trained(kind, model_folder(), tmp_path, options | {"max_steps": 3}, reward_funcs=same)
    assert caplog.text.count("every completion was cut off") == 1
    assert caplog.text.count("every group's rewards were equal") == equal
