"""Scripts in the shapes that public ones have, with only the import changed."""

import copy
import json
import logging
import os
import re
from dataclasses import dataclass, field

import datasets
import peft
import pytest
import runs
import tiny
import torch
import trl
import yaml
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, pipeline
from transformers.trainer_utils import get_last_checkpoint

import burnish
from burnish import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, RewardTrainer, SFTTrainer, data

CPU = {"use_cpu": True, "bf16": False, "logging_steps": 1}


def chat(question, *answers):
    return [{"role": "user", "content": question}, *({"role": "assistant", "content": a} for a in answers)]


def losses(trainer, name="loss"):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def correctness(prompts, completions, answer, **kwargs):
    assert prompts[0][-1]["role"] == "user"
    return [2.0 * (right in each[0]["content"]) for each, right in zip(completions, answer, strict=True)]


def has_digit(completions, **kwargs):
    return [0.5 if any(map(str.isdigit, each[0]["content"])) else 0.0 for each in completions]


def strict_format(completions, **kwargs):
    return [
        0.5 if re.match(r"^<answer>\n.*\n</answer>$", each[0]["content"]) else 0.0 for each in completions
    ]


def soft_format(completions, **kwargs):
    return [0.5 if re.search(r"[<>]", each[0]["content"]) else 0.0 for each in completions]


def brevity(completions, **kwargs):
    return [-0.001 * len(each[0]["content"]) for each in completions]


def test_grpo_with_five_rewards_and_the_options_of_2025(model_folder, tmp_path, caplog):
    rows = datasets.Dataset.from_list([{"question": each, "answer": "#### e"} for each in tiny.SENTENCES])
    system = {"role": "system", "content": "Answer between tags."}
    rows = rows.map(lambda row: {"prompt": [system, *chat(row["question"])], "answer": row["answer"][5:]})
    args = GRPOConfig(
        output_dir=str(tmp_path),
        run_name="tiny-GRPO",
        learning_rate=5e-3,
        adam_beta1=0.9,
        adam_beta2=0.99,
        weight_decay=0.1,
        warmup_ratio=0.25,
        lr_scheduler_type="cosine",
        logging_steps=1,
        bf16=True,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_generations=4,
        max_prompt_length=24,
        max_completion_length=12,
        num_train_epochs=1,
        save_steps=100,
        max_grad_norm=0.1,
        log_on_each_node=False,
        use_vllm=True,
        vllm_gpu_memory_utilization=0.35,
        vllm_device="cuda:0",
        report_to="none",
    )
    model = AutoModelForCausalLM.from_pretrained(model_folder(), torch_dtype=torch.bfloat16, device_map=None)
    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    tokenizer.pad_token = tokenizer.eos_token
    before = copy.deepcopy(model.state_dict())
    functions = [brevity, soft_format, strict_format, has_digit, correctness]
    trainer = GRPOTrainer(
        model=model, processing_class=tokenizer, reward_funcs=functions, args=args, train_dataset=rows
    )
    trainer.train()

    assert losses(trainer, "learning_rate") == pytest.approx([0, 5e-3, 3.75e-3, 1.25e-3])
    parts = [losses(trainer, f"rewards/{function.__name__}/mean") for function in functions]
    assert losses(trainer, "reward") == pytest.approx(list(map(sum, zip(*parts, strict=True))), abs=1e-6)
    assert max(losses(trainer, "completions/max_length")) <= 12
    (noticed,) = [message for message in caplog.messages if "no effect" in message]
    assert {"use_vllm", "vllm_device", "vllm_gpu_memory_utilization"} <= set(re.findall(r"\w+", noticed))
    assert "max_prompt_length=24" in caplog.text
    after = {name: value.cpu().bfloat16() for name, value in model.state_dict().items()}
    assert "lm_head.weight" in runs.changed(before, after)
    assert runs.checkpoints(tmp_path) == [4]


@pytest.mark.parametrize("library", [burnish, trl], ids=["our configs", "TRL's configs"])
def test_a_parser_with_a_subclass_a_recipe_and_a_mixture(library, model_folder, tmp_path, monkeypatch):
    @dataclass
    class MyConfig(library.SFTConfig):
        system_prompt: str | None = field(default=None, metadata={"help": "Put before each chat."})
        benchmarks: list[str] = field(default_factory=list)

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    entries = []
    for name, answer in {"yes": "Yes.", "no": "No."}.items():
        (tmp_path / name).mkdir()
        lines = (json.dumps({"messages": chat(each, answer), name: 1}) + "\n" for each in tiny.SENTENCES)
        (tmp_path / name / "train.jsonl").write_text("".join(lines))
        entries.append({"path": str(tmp_path / name), "columns": ["messages"]})
    recipe = {"model_name_or_path": model_folder(), "model_revision": "main", "dtype": "bfloat16"}
    recipe |= {
        "datasets": entries,
        "test_split_size": 0.25,
        "system_prompt": "Be brief.",
        "benchmarks": ["a"],
    }
    recipe |= CPU | {"output_dir": str(tmp_path / "out"), "learning_rate": 1.0, "log_level": "error"}
    recipe |= {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
    recipe |= {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}}
    recipe |= {"do_eval": True, "num_train_epochs": 1, "per_device_train_batch_size": 4, "seed": 1}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    monkeypatch.setattr("sys.argv", f"sft.py --config {tmp_path}/recipe.yaml --learning_rate 0.01".split())

    parser = library.TrlParser(
        (library.ScriptArguments, MyConfig, library.ModelConfig, library.DatasetMixtureConfig)
    )
    script_args, args, model_args, mixture = parser.parse_args_and_config()
    assert (args.get_process_log_level(), args.device.type, args.n_gpu) == (logging.ERROR, "cpu", 0)
    assert (args.should_log, args.train_batch_size, args.eval_batch_size) == (True, 4, 8)
    last = get_last_checkpoint(args.output_dir) if os.path.isdir(args.output_dir) else None
    system = {"role": "system", "content": args.system_prompt}
    rows = burnish.get_dataset(mixture).map(lambda row: {"messages": [system, *row["messages"]]})
    args.model_init_kwargs = {"revision": model_args.model_revision, "torch_dtype": model_args.dtype}
    args.model_init_kwargs |= {"use_cache": False, "device_map": None, "attn_implementation": None}
    trainer = SFTTrainer(
        model=model_args.model_name_or_path,
        args=args,
        train_dataset=rows[script_args.dataset_train_split],
        eval_dataset=rows[script_args.dataset_test_split],
        peft_config=burnish.get_peft_config(model_args),
    )
    metrics = trainer.train(resume_from_checkpoint=last, ignore_keys_for_eval=None).metrics
    trainer.log_metrics("train", metrics | {"train_samples": len(rows["train"])})
    trainer.save_metrics("train", metrics)
    trainer.save_state()
    trainer.model.generation_config.eos_token_id = trainer.tokenizer.eos_token_id
    assert trainer.is_local_process_zero() and not trainer.is_fsdp_enabled
    trainer.save_model(args.output_dir)
    if trainer.accelerator.is_main_process:
        trainer.create_model_card(dataset_name=script_args.dataset_name, tags=["mine"])
        trainer.model.config.use_cache = True
        trainer.model.config.save_pretrained(args.output_dir)
    trainer.save_metrics("eval", trainer.evaluate())

    assert (trainer.args.benchmarks, trainer.state.global_step) == (["a"], 3)
    assert losses(trainer, "learning_rate") == pytest.approx([0.01, 0.00775, 0.00325])
    assert {"train_loss", "eval_loss"} <= json.loads((tmp_path / "out/all_results.json").read_text()).keys()
    saved = AutoModelForCausalLM.from_pretrained(args.output_dir)
    assert saved.config.use_cache and "- mine" in (tmp_path / "out/README.md").read_text()
    trained = trainer.model.lm_head.weight
    assert torch.equal(saved.lm_head.weight.bfloat16(), trained.bfloat16())


def lora_run(model_folder, folder):
    model = AutoModelForCausalLM.from_pretrained(model_folder())
    model.config.use_cache = False
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    targets = ["q_proj", "v_proj", "down_proj"]
    trainer = SFTTrainer(
        model=model,
        tokenizer=AutoTokenizer.from_pretrained(model_folder()),
        train_dataset=datasets.Dataset.from_list([{"question": each} for each in tiny.SENTENCES]),
        formatting_func=lambda row: f"Question: {row['question']} Answer: Yes.",
        peft_config=peft.LoraConfig(r=4, lora_dropout=0.05, task_type="CAUSAL_LM", target_modules=targets),
        args=burnish.SFTConfig(
            folder, max_seq_length=64, max_steps=3, learning_rate=0.02, optim="paged_adamw_32bit", **CPU
        ),
    )
    trainer.train()
    trainer.model.save_pretrained(folder / "adapter")
    trainer.tokenizer.save_pretrained(folder / "adapter")
    return trainer


def test_a_lora_run_that_ends_in_merge_and_unload(model_folder, tmp_path):
    trainer = lora_run(model_folder, tmp_path)
    assert trainer.get_num_trainable_parameters() == 2 * 4 * (32 + 32 + 32 + 16 + 72 + 32)
    merged = trainer.model.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")

    expected = tiny.logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), runs.PROBE)
    assert not torch.allclose(expected, tiny.logits(tiny.model(), runs.PROBE), atol=1e-2)
    for model in (merged.eval(), AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        assert not any("lora" in name for name in model.state_dict())
        torch.testing.assert_close(tiny.logits(model, runs.PROBE), expected, rtol=1e-4, atol=1e-4)


def test_dpo_from_a_trained_adapter_equals_trls(model_folder, tmp_path):
    lora_run(model_folder, tmp_path)
    pairs = [{"chosen": chat(each, "Yes."), "rejected": chat(each, "No, never.")} for each in tiny.SENTENCES]

    def script(library):
        model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", is_trainable=True)
        folder = tmp_path / library.__name__
        trainer = library.DPOTrainer(
            model,
            None,
            args=library.DPOConfig(str(folder), max_steps=3, learning_rate=0.01, beta=0.2, **CPU),
            train_dataset=datasets.Dataset.from_list(pairs),
            processing_class=AutoTokenizer.from_pretrained(tmp_path / "adapter"),
        )
        trainer.train()
        trainer.save_model()
        return trainer

    ours, theirs = script(burnish), script(trl)
    assert losses(ours, "rewards/margins")[0] == 0  # The reference is the adapter, not the bare base.
    assert losses(ours) == pytest.approx(losses(theirs), rel=1e-4)
    runs.assert_computes_as(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "burnish"), ours)


@pytest.mark.parametrize("library", [burnish, trl], ids=["our config", "TRL's config"])
def test_a_reward_model_from_a_loaded_classifier(library, model_folder, tmp_path):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(model_folder(), num_labels=1)
    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    model.config.pad_token_id = tokenizer.pad_token_id
    rows = datasets.Dataset.from_list(runs.PAIRS).train_test_split(2, seed=0)
    options = {"max_steps": 8, "learning_rate": 0.01, "center_rewards_coefficient": 0.01}
    args = library.RewardConfig(str(tmp_path), remove_unused_columns=False, **options, **CPU)
    trainer = RewardTrainer(
        model=model,
        processing_class=tokenizer,
        args=args,
        train_dataset=rows["train"],
        eval_dataset=rows["test"],
    )
    trainer.train()
    trainer.save_model(args.output_dir)

    assert trainer.evaluate()["eval_accuracy"] == 1
    runs.assert_computes_as(model, trainer)
    score = pipeline("text-classification", str(tmp_path), function_to_apply="none", device="cpu")
    row = rows["test"][0]
    chosen, rejected = score([row["prompt"] + row[side] + tiny.END for side in ("chosen", "rejected")])
    assert chosen["score"] > rejected["score"]


def test_dpos_older_options_mean_what_they_did(model_folder, tokenizer, tmp_path):
    def first_loss(**options):
        args = DPOConfig(tmp_path, max_steps=1, overwrite_output_dir=True, **CPU, **options)
        return DPOTrainer(model_folder(), args=args, train_dataset=runs.PAIRS).train().training_loss

    assert first_loss(rpo_alpha=0.5) == pytest.approx(first_loss() + 0.5 * first_loss(loss_type="sft"))

    whole, cut = (
        data.preference_dataset(runs.PAIRS[:1], tokenizer, DPOConfig(**options)).fetch([0])[0][0]
        for options in ({}, {"max_completion_length": 2})
    )
    kept = len(tokenizer(runs.PAIRS[0]["prompt"]).input_ids) + 2
    assert [list(ids) for ids, _ in cut] == [list(ids)[:kept] for ids, _ in whole]
    with pytest.raises(burnish.BurnishError, match="max_completion_length must be at least 1"):
        DPOConfig(max_completion_length=-1)


def test_a_logged_config_holds_no_token():
    args = burnish.SFTConfig(hub_token="hf_first", model_init_kwargs={"token": "hf_second", "revision": "v2"})
    for text in (f"{args}", args.to_json_string()):
        assert "hf_" not in text and "v2" in text
    assert args.model_init_kwargs["token"] == "hf_second"
