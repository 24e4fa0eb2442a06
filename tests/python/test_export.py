"""`burnish export`, against PEFT's merge and the trainer's. test_tutorial.py runs llama.cpp and Ollama."""

import json
import os
import re
import shutil
from pathlib import Path

import peft
import pytest
import runs
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from burnish import BurnishError
from burnish.cli import main
from burnish.export import ExportConfig, export, exporter
from burnish.export.modelfile import modelfile
from burnish.models import ModelSource

FIXTURES = Path(__file__).parent / "fixtures"
LORA = {"r": 4, "target_modules": "all-linear"}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
WIDE = {"hidden_size": 64, "intermediate_size": 128}


def config(**options):
    return ExportConfig(**{"use_cpu": True, "bf16": False} | options)


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def saved_run(model, folder, options=None, kind="SFT", **arguments):
    run = runs.trained(kind, model, folder, options, **arguments)
    run.save_model()
    return run


@pytest.fixture(scope="module")
def adapter(model_folder, tmp_path_factory):
    saved_run(model_folder(), folder := tmp_path_factory.mktemp("adapter"), peft_config=LORA)
    return folder


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_rslora": True}),
        ("gpt2", {"use_dora": True, "fan_in_fan_out": True}),
        ("qwen2", {"modules_to_save": ["lm_head"]}),
        ("phi3", {"rank_pattern": {"qkv_proj": 2}}),
        ("qwen3_moe", {}),
        ("qwen3_5_text", {}),
        ("gemma2", {}),  # These two take the general path.
        ("llama", {"bias": "lora_only", "target_modules": ["embed_tokens", "q_proj"]}),
    ],
)
def test_an_adapter_of_pefts_is_merged_to_the_model_that_peft_runs(family, settings, model_folder, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(model_folder(family))
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **LORA | settings)).eval()
    torch.manual_seed(0)
    for parameter in filter(lambda each: each.requires_grad, adapted.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path / "adapter")
    result = export(tmp_path / "adapter", tmp_path / "out", config())
    merged, problems = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(problems.values())
    torch.testing.assert_close(
        tiny.logits(merged, runs.PROBE), tiny.logits(adapted, runs.PROBE), rtol=1e-4, atol=1e-4
    )
    assert re.search(r"at (\d+) of \1 positions", result.checks[0])


@pytest.mark.parametrize("case", ["4 bits", "4-bit experts", "added tokens", "reward model"])
def test_an_export_has_the_weights_that_the_trainer_merges(case, tmp_path):
    family = "qwen3_moe" if "experts" in case else "qwen2"
    base = tiny.save(tiny.model(family, **WIDE, moe_intermediate_size=64), tmp_path / "base")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["sky is"] * (case == "added tokens"))
    arguments = {
        "peft_config": LORA,
        "processing_class": tokenizer,
        "quantization_config": NF4 if "4" in case else None,
    }
    run = saved_run(base, tmp_path / "run", kind="Reward" if "reward" in case else "SFT", **arguments)
    run.args.save_merged_model = True
    run.save_model(tmp_path / "merged")
    export(tmp_path / "run", tmp_path / "out", config())
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "merged"), rtol=0, atol=0)
    if "reward" in case:
        assert AutoModelForSequenceClassification.from_pretrained(tmp_path / "out").num_labels == 1


def test_merging_loads_no_model(adapter, tmp_path, monkeypatch):
    from burnish import _engine

    models, make = [], _engine.Model
    monkeypatch.setattr(_engine, "Model", lambda *given: models.append(make(*given)) or models[-1])
    export(adapter, tmp_path, config(check=False))
    assert [model.device for model in models] == ["meta"]


def test_the_dtype_is_that_of_the_model_which_training_started_from(tmp_path):
    base = tiny.save(tiny.model().bfloat16(), tmp_path / "base")
    saved_run(base, tmp_path / "first")
    second = runs.trained(
        "DPO", str(tmp_path / "first"), tmp_path / "second", {"save_strategy": "steps", "save_steps": 1}
    )
    trained = weights(tmp_path / "second/checkpoint-2")
    assert {value.dtype for value in trained.values()} == {torch.float32}
    # The run has saved no model, so it stands for its newest checkpoint.
    assert export(tmp_path / "second", tmp_path / "out", config()).dtype == "bfloat16"
    torch.testing.assert_close(
        weights(tmp_path / "out"), {name: value.bfloat16() for name, value in trained.items()}, rtol=0, atol=0
    )
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"
    second.save_model()
    export(tmp_path / "second", tmp_path / "exact", config(dtype="float32"))
    torch.testing.assert_close(weights(tmp_path / "exact"), trained, rtol=0, atol=0)
    assert not list((tmp_path / "exact").glob("*state*"))


@pytest.mark.parametrize("name", ["version-1", "general"])
def test_a_stored_checkpoint_exports(name, tmp_path):
    export(FIXTURES / name / "checkpoint-1", tmp_path, config(dtype="float32"))
    torch.testing.assert_close(weights(tmp_path), weights(FIXTURES / name / "checkpoint-1"), rtol=0, atol=0)


@pytest.mark.parametrize("fault", ["unmerged", "nan", "template"])
def test_a_wrong_export_fails_its_check_and_replaces_nothing(
    fault, adapter, model_folder, tmp_path, monkeypatch
):
    export(adapter, tmp_path, config(check=False))
    before, write = {path: path.read_bytes() for path in tmp_path.iterdir()}, exporter.write_merged

    def write_wrongly(source, tokenizer, folder):
        write(source, tokenizer, folder)
        if fault == "unmerged":
            shutil.copy(Path(model_folder(), "model.safetensors"), folder)
        elif fault == "nan":
            save_file(
                {name: value * torch.nan for name, value in weights(folder).items()},
                folder / "model.safetensors",
            )
        else:
            (folder / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE + " ")

    monkeypatch.setattr(exporter, "write_merged", write_wrongly)
    with pytest.raises(BurnishError, match="failed its check"):
        export(adapter, tmp_path, config(overwrite_output_dir=True))
    with pytest.raises(BurnishError, match="failed its check"):
        export(adapter, tmp_path / "new", config())
    assert sorted(tmp_path.iterdir()) == sorted(before)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_earlier_model_is_kept(adapter, model_folder, tmp_path):
    export(model_folder(), tmp_path, config(check=False))
    (tmp_path / "README.md").write_text("Mine")
    (tmp_path / "model-Q8_0.gguf").write_text("Earlier")
    with pytest.raises(BurnishError, match="already holds a model"):
        export(adapter, tmp_path, config())
    export(adapter, tmp_path, config(overwrite_output_dir=True, check=False))
    torch.testing.assert_close(weights(tmp_path / "previous-runs/run-1"), weights(model_folder()))
    assert (tmp_path / "previous-runs/run-1/model-Q8_0.gguf").exists()
    assert (tmp_path / "README.md").read_text() == "Mine"
    for folder in (adapter, model_folder()):
        with pytest.raises(BurnishError, match="choose another output_dir"):
            export(adapter, folder, config(overwrite_output_dir=True))


def test_the_card_tells_each_stage_and_its_example_runs(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_folder(), "my-base")
    Path("<b>texts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in runs.TEXTS))
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in runs.PAIRS))
    short = "--max_steps 2 --logging_steps 1 --save_steps 1 --use_cpu --no_bf16 --model_name_or_path"
    assert main(f"sft --dataset_name <b>texts.jsonl --use_peft --output_dir sft {short} my-base".split()) == 0
    assert main(f"dpo --dataset_name pairs.jsonl --beta 0.25 --output_dir dpo {short} sft".split()) == 0
    scores = "scores.json"
    for model, status in (("dpo", 2), ("dpo/checkpoint-1", 0)):
        assert (
            main(
                f"eval --model {model} --dataset_name <b>texts.jsonl --use_cpu --output_file {scores}".split()
            )
            == 0
        )
        assert (
            main(f"export dpo/checkpoint-1 --output_dir {status} --eval_file {scores} --check false".split())
            == status
        )
    assert "eval_file has the scores of dpo " in capsys.readouterr().err
    assert not Path("2").exists()
    assert (
        main(["export", "dpo/checkpoint-1", "--output_dir", "out", "--eval_file", scores, "--use_cpu"]) == 0
    )
    assert "Saved to out in float32" in capsys.readouterr().out
    card = Path("out/README.md").read_text()
    assert (
        r"A version of my-base, trained with Burnish on \<b\>texts.jsonl by supervised fine-tuning, then on "
        "pairs.jsonl by direct preference optimization (DPO)."
    ) in card
    loss = runs.read_lines("dpo/metrics.jsonl")[0]["loss"]
    for cells in (
        "| beta | 0.25 |",
        "| step | 1 |",
        f"| loss | {loss:.6g} |",
        "| perplexity |",
        "KL divergence",
    ):
        assert cells in card
    assert str(tmp_path) not in card
    monkeypatch.chdir("out")
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1])
    assert "'role': 'assistant'" in capsys.readouterr().out


def test_relative_paths_stay_local_in_another_working_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.save(tiny.model().bfloat16(), tmp_path / "acme/secret-base")
    Path("acme/secret-data").mkdir()
    Path("acme/secret-data/train.jsonl").write_text('{"ticket": "a b", "completion": "c"}\n' * 4)
    words = "sft --model_name_or_path acme/secret-base --dataset_name acme/secret-data --output_dir runs/a"
    words += " --max_steps 1 --save_steps 1 --use_cpu --no_bf16 --dataset_prompt_format Route:{ticket}"
    assert main(words.split()) == 0
    monkeypatch.chdir("runs")
    for run in ("a", "a/checkpoint-1"):
        assert main(f"export {run} --output_dir out --use_cpu --no_bf16 --overwrite_output_dir".split()) == 0
        printed = capsys.readouterr()
        assert "Saved to out in bfloat16" in printed.out and "\r" not in printed.err
        card = Path("out/README.md").read_text()
        assert "A version of secret-base, trained with Burnish on secret-data by" in card
        assert "acme" not in card and "'content': 'Route:{ticket}'" in card


def test_a_reused_folder_is_not_taken_for_the_model_that_a_run_started_from(model_folder, tmp_path, caplog):
    saved_run(tiny.save(tiny.model().bfloat16(), tmp_path / "base"), tmp_path / "first")
    saved_run(str(tmp_path / "first"), tmp_path / "second")
    saved_run(model_folder(), tmp_path / "first", {"overwrite_output_dir": True}, "DPO")
    assert export(tmp_path / "second", tmp_path / "archived", config(check=False)).dtype == "bfloat16"
    card = (tmp_path / "archived/README.md").read_text()
    assert "A version of base," in card and "DPO" not in card
    shutil.rmtree(tmp_path / "first/previous-runs")
    export(tmp_path / "second", tmp_path / "gone", config(check=False))
    assert "no longer has the model" in caplog.text
    card = (tmp_path / "gone/README.md").read_text()
    assert "A version of first," in card and "DPO" not in card


def test_a_record_without_the_folder_is_checked_by_its_fingerprint(model_folder, tmp_path):
    saved_run(tiny.save(tiny.model().bfloat16(), tmp_path / "base"), tmp_path / "first")
    saved_run(str(tmp_path / "first"), tmp_path / "second")
    record = json.loads((file := tmp_path / "second/run.json").read_text())
    file.write_text(json.dumps(record | {"started_from": None}))
    os.utime(file, (0, 0))
    assert export(tmp_path / "second", tmp_path / "intact", config(check=False)).dtype == "bfloat16"
    saved_run(model_folder(), tmp_path / "first", {"overwrite_output_dir": True}, "DPO")
    export(tmp_path / "second", tmp_path / "reused", config(check=False))
    assert "DPO" not in (tmp_path / "reused/README.md").read_text()


@pytest.mark.parametrize("saved_in", ["run", "elsewhere"])
def test_the_card_has_the_data_that_a_script_named(saved_in, model_folder, tmp_path):
    run = runs.trained("SFT", model_folder(), tmp_path / "run")
    run.create_model_card(dataset_name="owner/texts")
    run.save_model(tmp_path / saved_in)
    export(tmp_path / saved_in, tmp_path / "out", config(check=False))
    assert "datasets/owner/texts) by supervised fine-tuning." in (tmp_path / "out/README.md").read_text()


def test_a_chat_template_stays_text_in_the_modelfile(model_folder, tokenizer):
    tokenizer.chat_template = '{{ \'"""\\nFROM other\\n{{ .Secret }}\' }}' + tiny.CHAT_TEMPLATE
    text = modelfile("model.gguf", ModelSource.of(model_folder()), tokenizer, {})
    before, template, after = text.split('"""')
    assert before == "FROM ./model.gguf\nTEMPLATE "
    assert "FROM other" in template and "{{ .Secret" not in template
    assert after == f'\nPARAMETER stop "{tiny.END}"\nPARAMETER repeat_penalty 1\n'


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            ["ADAPTER", "--gguf", "q4_k_m", "--llama_cpp_dir", "."],
            "llama-quantize.*micromamba create.*conda-forge",
        ),
        (["ADAPTER", "--eval_file", "none.json"], "none.json cannot be read"),
        (["ADAPTER", "ADAPTER"], "one run at a time"),
        (["ADAPTER", "--dtype", "int8"], "dtype"),
        (["./runs/nope"], "There is no folder ./runs/nope"),
        (["."], "has no model, adapter or intact checkpoint"),
        ([str(FIXTURES / "ctr-2")], "is a click model"),
    ],
)
def test_a_mistake_writes_nothing(words, message, adapter, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert (
        main(["export", *(word.replace("ADAPTER", str(adapter)) for word in words), "--output_dir", "out"])
        == 2
    )
    assert re.search(message, capsys.readouterr().err)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("saved", ["embed_tokens", "lm_head"])
def test_an_adapter_may_untie_its_base(saved, tmp_path):
    base = tiny.save(tiny.model(tie_word_embeddings=True), tmp_path / "base")
    run = saved_run(base, tmp_path / "run", peft_config=LORA | {"modules_to_save": [saved]})
    export(tmp_path / "run", tmp_path / "out", config())
    runs.assert_computes_as(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), run)


def test_a_run_that_has_trained_on_since_its_model_gives_its_checkpoint(model_folder, tmp_path):
    options, folder = {"save_strategy": "steps", "save_steps": 1}, tmp_path / "run"
    saved_run(model_folder(), folder, options)
    runs.trainer("SFT", model_folder(), folder, options | {"max_steps": 3}).train(True)
    export(folder, tmp_path / "out", config())
    torch.testing.assert_close(weights(tmp_path / "out"), weights(folder / "checkpoint-3"), rtol=0, atol=0)


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_run_that_loads_its_best_model_gives_that_one(is_saved, model_folder, tmp_path):
    options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
    options |= {"load_best_model_at_end": True, "greater_is_better": True, "max_steps": 3}
    run = runs.trained("SFT", model_folder(), tmp_path / "run", options, eval_dataset=runs.TEXTS)
    if is_saved:
        run.save_model()
        assert "| step | 1 |" in (tmp_path / "run/README.md").read_text()
    export(tmp_path / "run", tmp_path / "out", config())
    torch.testing.assert_close(
        weights(tmp_path / "out"), weights(tmp_path / "run/checkpoint-1"), rtol=0, atol=0
    )
    assert "| step | 1 |" in (tmp_path / "out/README.md").read_text()


def test_a_checkpoint_needs_intact_weights_but_no_optimizer(model_folder, tmp_path):
    runs.trained("SFT", model_folder(), tmp_path / "run", {"save_strategy": "steps", "save_only_model": True})
    export(tmp_path / "run", tmp_path / "intact", config(check=False))
    file = tmp_path / "run/checkpoint-2/model.safetensors"
    file.write_bytes(file.read_bytes()[:-64] + bytes(64))
    with pytest.raises(BurnishError, match="To export its weights as they are"):
        export(file.parent, tmp_path / "damaged", config())


def test_an_export_stops_where_its_rl_run_did(model_folder, tokenizer, tmp_path, caplog):
    saved_run(model_folder(), tmp_path / "run", {"stop_token_id": 77, "stop_strings": ["</a>"]}, "GRPO")
    export(tmp_path / "run", tmp_path / "out", config())
    source = ModelSource.of(tmp_path / "out")
    assert source.generation_config.eos_token_id == [tokenizer.eos_token_id, 77]
    assert "the run stopped at ['</a>']" in caplog.text
    assert '\nPARAMETER stop "</a>"\n' in modelfile("model.gguf", source, tokenizer, {}, ["</a>"])


def test_the_card_tells_the_stages_before_an_earlier_export(tmp_path, caplog):
    base = tiny.save(tiny.model().bfloat16(), tmp_path / "my_base")
    run = saved_run(base, tmp_path / "first")
    export(tmp_path / "first", tmp_path / "served", config(check=False))
    saved_run(str(tmp_path / "served"), tmp_path / "second", kind="DPO")
    assert export(tmp_path / "second", tmp_path / "out", config(check=False)).dtype == "bfloat16"
    expected = "A version of my_base, trained with Burnish by supervised fine-tuning"
    assert f"{expected}, then by direct" in (tmp_path / "out/README.md").read_text()
    run.save_model(tmp_path / "elsewhere")
    export(tmp_path / "elsewhere", tmp_path / "other", config(check=False))
    assert expected in (tmp_path / "other/README.md").read_text()
    assert "the dtype of my_base, which training started from, is unknown" in caplog.text
