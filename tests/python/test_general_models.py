"""What the native path cannot compute runs on the general path, as transformers and PEFT would run it."""

import copy
import gc
import json
import weakref

import peft
import pytest
import runs
import tiny
import torch
import traces
import transformers
from safetensors.torch import load_file
from tools.families import trial
from transformers import LlamaForCausalLM

from burnish import BurnishError
from burnish.models.files import ModelFiles

GENERAL = {"model_impl": "transformers"}


def trainer(kind, model, folder, options=None, **arguments):
    return runs.trainer(kind, model, folder, options, processing_class=tiny.tokenizer(), **arguments)


class Shifted(LlamaForCausalLM):
    """Its logits depend on the input in a way that no head has."""

    def forward(self, input_ids=None, **keywords):
        output = super().forward(input_ids=input_ids, **keywords)
        output.logits = output.logits + 3 * torch.nn.functional.one_hot(input_ids, tiny.VOCABULARY)
        if (labels := keywords.get("labels")) is not None:
            output.loss = self.loss_function(output.logits, labels, tiny.VOCABULARY)
        return output


def subclassed(model):
    model.__class__ = Shifted


def hooked(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _module, _inputs, output: 2 * output)


def mixing_tokens(model):
    """So weak that only the probe's NaNs show it."""
    model.model.layers[0].mlp.register_forward_hook(
        lambda _module, _inputs, output: output + 1e-7 * output.cumsum(1)
    )


def gradient_hooks(model):
    model.lm_head.weight.register_hook(lambda gradient: 3 * gradient)
    model.model.layers[1].mlp.up_proj.weight.register_hook(lambda gradient: -gradient)


def swapped(model):
    model.model.norm = torch.nn.LayerNorm(32)
    model.lm_head = torch.nn.Sequential(torch.nn.Tanh(), model.lm_head)


def only_in_training(model):
    model.model.norm.register_forward_hook(
        lambda module, _inputs, output: output * (2 if module.training else 1)
    )


@pytest.mark.parametrize(
    "change, slower",
    [
        (subclassed, "the fused head"),
        (hooked, None),
        (mixing_tokens, "packing"),
        (gradient_hooks, "the fused head"),
        (swapped, "the fused head"),
        (only_in_training, None),
    ],
)
def test_a_changed_model_gets_its_own_gradients(change, slower, tmp_path, caplog):
    def changed():
        change(model := tiny.model())
        return model

    rows = [tiny.tokenizer()(row["text"] + tiny.END).input_ids for row in runs.TEXTS]
    trial.reference_loss(model := changed().train(), rows).backward()
    found = traces.ours("SFT", changed(), tmp_path, {"max_steps": 1, "per_device_train_batch_size": 8})
    traces.assert_same_tensors(
        found.gradients[0], {name: one.grad for name, one in model.named_parameters()}, "gradient"
    )
    assert "runs on the general path" in caplog.text
    assert f"runs without {slower}" in caplog.text if slower else "runs without" not in caplog.text
    with pytest.raises(BurnishError, match="native path cannot compute"):
        trainer("SFT", changed(), tmp_path, {"model_impl": "burnish"})


def test_terms_that_a_model_adds_to_its_loss_count_in_sft(tmp_path):
    def with_z_loss(logits, labels, **_):
        scored = logits[:, :-1].flatten(0, 1)
        return (
            torch.nn.functional.cross_entropy(scored, labels[:, 1:].flatten())
            + 0.1 * scored.logsumexp(1).square().mean()
        )

    model, reference = tiny.model(), tiny.model()
    model.loss_function = reference.loss_function = with_z_loss
    rows = [torch.tensor([tiny.tokenizer()(row["text"] + tiny.END).input_ids]) for row in runs.TEXTS]
    loss = sum(reference(row, labels=row).loss * (row.shape[1] - 1) for row in rows) / sum(
        row.shape[1] - 1 for row in rows
    )
    loss.backward()
    found = traces.ours("SFT", model, tmp_path, {"max_steps": 1, "per_device_train_batch_size": 8})
    assert found.logged("loss") == pytest.approx([loss.item()], rel=1e-5)
    traces.assert_same_tensors(
        found.gradients[0], {name: one.grad for name, one in reference.named_parameters()}, "gradient"
    )


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
def test_a_hook_that_is_added_between_runs_takes_effect(model_impl, tmp_path):
    def second_run(change):
        run = trainer("SFT", tiny.model(), tmp_path, {"model_impl": model_impl, "adam_epsilon": 1e-2})
        run.train()
        change(run.model)
        run.train()
        return traces.flat(runs.weights(run))

    plain = second_run(lambda model: None)
    neutral = second_run(lambda model: model.model.norm.register_forward_hook(lambda *_: None))
    torch.testing.assert_close(neutral, plain, rtol=0, atol=1e-5)
    assert (second_run(hooked) - plain).abs().max() > 1e-3


def test_the_models_dropout_is_off_and_stays_in_its_config(tmp_path):
    rates = {"resid_pdrop": 0.5, "attn_pdrop": 0.5, "embd_pdrop": 0.5}
    found = traces.ours("SFT", model := tiny.model("gpt2", **rates), tmp_path, GENERAL)
    traces.assert_same(found, traces.ours("SFT", tiny.model("gpt2"), tmp_path, GENERAL))
    assert model.config.attn_pdrop == model.transformer.drop.p == 0.5
    assert not model.training


def test_neftune_adds_noise_of_its_size_only_in_training(tmp_path):
    model, seen = tiny.model(), []
    model.model.layers[0].register_forward_pre_hook(lambda _module, inputs: seen.append(inputs[0].detach()))
    ids = list(range(3, 203))
    rows, options = [{"input_ids": ids}], {"neftune_noise_alpha": 8.0, "learning_rate": 0, "max_steps": 1}
    run = trainer("SFT", model, tmp_path, options, train_dataset=rows, eval_dataset=rows)
    run.train()
    noise = seen[-1][0] - model.model.embed_tokens.weight[ids]
    assert noise.abs().max().item() == pytest.approx(8 / (200 * 32) ** 0.5, rel=0.01)
    assert noise.std().item() == pytest.approx(8 / (3 * 200 * 32) ** 0.5, rel=0.03)
    run.evaluate()
    assert torch.equal(seen[-1][0], model.model.embed_tokens.weight[ids])


TARGETS = {"target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}
PROMPT = {"num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}


@traces.cases(
    "config",
    dora=peft.LoraConfig(use_dora=True, **TARGETS),
    pissa=peft.LoraConfig(r=4, init_lora_weights="pissa", **TARGETS),
    biases_and_ranks=peft.LoraConfig(lora_bias=True, rank_pattern={"q_proj": 2}, **TARGETS),
    embedding_and_head=peft.LoraConfig(target_modules=["embed_tokens", "lm_head"], task_type="CAUSAL_LM"),
    some_tokens=peft.LoraConfig(trainable_token_indices=[5, 7, 260], **TARGETS),
    adalora=peft.AdaLoraConfig(total_step=10, **TARGETS),
    ia3=peft.IA3Config(feedforward_modules=["down_proj"], **TARGETS),
    loha=peft.LoHaConfig(**TARGETS),
    lokr=peft.LoKrConfig(**TARGETS),
    oft=peft.OFTConfig(oft_block_size=8, **TARGETS),
    vera=peft.VeraConfig(r=8, **TARGETS),
    layer_norms=peft.LNTuningConfig(task_type="CAUSAL_LM"),
    prompt_tuning=peft.PromptTuningConfig(**PROMPT),
    p_tuning=peft.PromptEncoderConfig(encoder_hidden_size=8, **PROMPT),
    prefix_tuning=peft.PrefixTuningConfig(**PROMPT),
)
def test_a_peft_method_has_pefts_gradients_and_saves_for_peft(config, model_folder, tmp_path):
    def adapted():
        base = LlamaForCausalLM.from_pretrained(model_folder("llama"))
        torch.manual_seed(0)
        return peft.get_peft_model(base, copy.deepcopy(config))

    rows = [torch.tensor([tiny.tokenizer()(row["text"] + tiny.END).input_ids]) for row in runs.TEXTS]
    reference = adapted().train()
    trained = sum(row.shape[1] - 1 for row in rows)
    for row in rows:
        labels = torch.cat([torch.tensor([[-100]]), row[:, 1:]], 1)
        (
            reference(input_ids=row, attention_mask=torch.ones_like(row), labels=labels).loss
            * (row.shape[1] - 1)
            / trained
        ).backward()
    found = trial.Gradients()
    trainer(
        "SFT", adapted(), tmp_path, {"max_steps": 1, "per_device_train_batch_size": 8}, callbacks=[found]
    ).train()
    expected = {name: one.grad for name, one in reference.named_parameters() if one.grad is not None}
    traces.assert_same_tensors({name: found.values[name] for name in expected}, expected, "gradient")

    run = runs.trained(
        "GRPO", model_folder("llama"), tmp_path, {"beta": 0.1}, peft_config=config, reward_funcs=traces.varied
    )
    run.save_model()
    logits = tiny.logits(run.model.eval(), runs.PROBE)
    assert not torch.allclose(logits[-1], tiny.logits(tiny.model(), runs.PROBE)[-1], atol=1e-4)
    torch.testing.assert_close(
        tiny.logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path), runs.PROBE), logits
    )
    again = runs.trainer("SFT", str(tmp_path), tmp_path / "again")
    torch.testing.assert_close(tiny.logits(again.model.eval(), runs.PROBE), logits)


def test_lora_on_experts_merges_under_the_names_on_disk(tmp_path):
    folder = tiny.save(tiny.model("olmoe"), tmp_path / "base")
    config = peft.LoraConfig(
        target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"]
    )
    run = runs.trained("SFT", folder, tmp_path / "run", {"save_merged_model": True}, peft_config=config)
    before = runs.weights(run)
    run.save_model()
    assert not runs.changed(before, runs.weights(run))
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    torch.testing.assert_close(
        tiny.logits(merged, runs.PROBE), tiny.logits(run.model.eval(), runs.PROBE), rtol=1e-4, atol=1e-4
    )
    assert (
        load_file(tmp_path / "run/model.safetensors").keys()
        == load_file(tmp_path / "base/model.safetensors").keys()
    )


@pytest.mark.parametrize("is_edited", [False, True])
def test_an_adapter_is_saved_with_its_base_only_if_no_file_has_that(is_edited, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.save(tiny.model("olmoe"), tmp_path / "base")
    )
    model.model.layers[0].mlp.experts.down_proj.data.add_(is_edited)
    run = trainer("SFT", model, tmp_path / "run", peft_config=peft.LoraConfig(target_modules=["q_proj"]))
    run.train()
    run.save_model()
    assert (tmp_path / "run/base_model").exists() == is_edited
    saved = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run")
    torch.testing.assert_close(tiny.logits(saved, runs.PROBE), tiny.logits(run.model.eval(), runs.PROBE))


def test_new_tokens_train_with_an_adapter_and_load_again(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    folder, rows = tiny.save(tiny.model("phi"), tmp_path / "base"), [{"text": "The <new> sky <new>"}] * 4
    run = runs.trained(
        "SFT",
        folder,
        tmp_path / "run",
        train_dataset=rows,
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(target_modules=["q_proj"]),
    )
    run.save_model()
    tokens = [5, tiny.VOCABULARY, 7]
    again = runs.trainer("SFT", str(tmp_path / "run"), tmp_path / "again")
    torch.testing.assert_close(tiny.logits(again.model.eval(), tokens), tiny.logits(run.model.eval(), tokens))
    assert "model.embed_tokens.weight" in run.engine_model.shapes(only_trained=True)


def test_an_encoder_trains_as_a_reward_model(tmp_path):
    config = transformers.BertConfig(
        vocab_size=tiny.VOCABULARY,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=48,
        num_labels=1,
    )
    model = tiny.randomise(transformers.BertForSequenceClassification(config)).eval()
    sides = [
        tiny.tokenizer()([row["prompt"] + row[side] + tiny.END for row in runs.PAIRS]).input_ids
        for side in ("chosen", "rejected")
    ]
    chosen, rejected = (torch.cat([tiny.logits(model, ids) for ids in side]) for side in sides)
    run = trainer("Reward", model, tmp_path, {"per_device_train_batch_size": 8, "learning_rate": 1e-3})
    run.train()
    first, second = (entry["loss"] for entry in run.state.log_history[:2])
    assert first == pytest.approx(-torch.nn.functional.logsigmoid(chosen - rejected).mean().item(), rel=1e-5)
    assert second < first


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, inputs, output: -output)
"""


def test_a_models_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tmp_path / "model"
    tiny.save(tiny.model(), folder)
    (folder / "own.py").write_text(REMOTE_CODE)
    code = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
    }
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | code))
    with pytest.raises(BurnishError, match="set trust_remote_code"):
        runs.trainer("SFT", str(folder), tmp_path / "run")
    run = runs.trainer("SFT", str(folder), tmp_path / "run", {"trust_remote_code": True})
    torch.testing.assert_close(
        run.engine_model.logits(runs.PROBE), -tiny.logits(tiny.model(), runs.PROBE), rtol=1e-4, atol=1e-4
    )
    run.train()
    run.save_model()
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run", trust_remote_code=True)
    torch.testing.assert_close(tiny.logits(saved, runs.PROBE), tiny.logits(run.model, runs.PROBE))


@pytest.mark.parametrize("kind", ["SFT", "GRPO"])
def test_a_step_that_runs_out_of_memory_is_repeated_in_smaller_parts(kind, tmp_path):
    def run(most_tokens):
        def limit(_module, inputs):
            if torch.is_grad_enabled() and is_training and inputs[0].shape[:2].numel() > most_tokens:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        model, is_training = traces.policy(), []
        model.model.norm.register_forward_pre_hook(limit)
        return traces.ours(
            kind, model, tmp_path, {}, callbacks=[runs.at("step_begin", 0, lambda: is_training.append(1))]
        )

    found = run(30)
    assert found.logged("out_of_memory_retries")
    traces.assert_same(found, run(1000))


def test_a_deleted_trainer_frees_its_module(tmp_path):
    run = runs.trained(
        "GRPO", tiny.save(tiny.model("lfm2"), tmp_path / "base"), tmp_path / "run", {"beta": 0.1}
    )
    module = weakref.ref(run.model)
    del run
    gc.collect()
    assert module() is None


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_fetched(family, tmp_path, monkeypatch):
    tiny.config(family, hidden_size=2**16, intermediate_size=2**18, num_hidden_layers=8).save_pretrained(
        tmp_path / "hub"
    )
    asked = []

    def download(files, filename, **_):
        asked.extend([] if files.options.get("local_files_only") else [filename])
        return path if (path := tmp_path / "hub" / filename).exists() else None

    monkeypatch.setattr(ModelFiles, "_download", download)
    with pytest.raises(BurnishError, match="does not fit"):
        trainer("SFT", "someone/huge", tmp_path / "run")
    assert "config.json" in asked
    assert not [name for name in asked if "safetensors" in name]


def test_models_that_cannot_train_are_refused_by_name(tmp_path):
    bert = transformers.BertConfig(
        vocab_size=tiny.VOCABULARY, hidden_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    with pytest.raises(BurnishError, match="BertLMHeadModel is not a causal language model"):
        trainer("SFT", tiny.randomise(transformers.BertLMHeadModel(bert)), tmp_path)
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    with pytest.raises(BurnishError, match="t5 is an encoder-decoder"):
        trainer("SFT", str(tmp_path / "t5"), tmp_path)
    folder = tiny.save(tiny.model("phi"), tmp_path / "phi")
    with pytest.raises(BurnishError, match=r"have no model\.layers\.2\."):
        trainer("SFT", folder, tmp_path / "run", {"model_init_kwargs": {"num_hidden_layers": 3}})


def test_a_models_files_cannot_make_it_run_code(tmp_path):
    folder = tmp_path / "model"
    tiny.save(model := tiny.model("gemma2"), folder)
    with pytest.raises(BurnishError, match="would run code from the hub"):
        runs.trainer(
            "SFT",
            str(folder),
            tmp_path / "run",
            {"model_init_kwargs": {"attn_implementation": "someone/kernel"}},
        )
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(BurnishError, match="only safetensors are read"):
        runs.trainer("SFT", str(folder), tmp_path / "run")


@traces.cases(
    "config",
    head=peft.LoraConfig(target_modules=["q_proj", "lm_head"]),
    embedding=peft.LoraConfig(target_modules=["embed_tokens"]),
    saved_head=peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head", "norm"]),
    some_tokens=peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[5, 7, 260]),
    dora=peft.LoraConfig(target_modules=["q_proj"], use_dora=True),
    layer_norms=peft.LNTuningConfig(target_modules=["input_layernorm"]),
)
def test_a_merged_model_with_a_tied_head_equals_the_trained_one(config, tmp_path):
    folder = tiny.save(tiny.model("gemma2", tie_word_embeddings=True), tmp_path / "base")
    run = runs.trained("SFT", folder, tmp_path / "run", {"save_merged_model": True}, peft_config=config)
    logits = tiny.logits(run.model.eval(), runs.PROBE)
    run.save_model()
    assert torch.equal(tiny.logits(run.model, runs.PROBE), logits)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    torch.testing.assert_close(tiny.logits(saved, runs.PROBE), logits, rtol=1e-4, atol=1e-4)
    assert saved.config.tie_word_embeddings == torch.equal(
        saved.lm_head.weight, saved.model.embed_tokens.weight
    )


@traces.cases(
    "config", bias=peft.LoraConfig(lora_bias=True, **TARGETS), prompt=peft.PromptTuningConfig(**PROMPT)
)
def test_an_adapter_that_cannot_be_merged_is_refused_before_training(config, model_folder, tmp_path):
    run = runs.trainer("SFT", model_folder(), tmp_path, {"save_merged_model": True}, peft_config=config)
    with pytest.raises(BurnishError, match="unset save_merged_model"):
        run.train()
    assert run.state.global_step == 0


def test_an_adapter_in_bfloat16_keeps_the_shortcuts_and_a_replaced_forward(tmp_path, caplog):
    model, calls = tiny.model(), []
    forward = model.forward
    model.forward = lambda **inputs: calls.append(torch.is_autocast_enabled("cpu")) or forward(**inputs)
    rows, options = [{"prompt": " ".join(tiny.SENTENCES)}], {"bf16": True}
    run = trainer(
        "GRPO", model, tmp_path, options, train_dataset=rows, peft_config=peft.LoraConfig(**TARGETS)
    )
    calls.clear()
    run.train()
    assert set(calls) == {False}
    assert [line for line in caplog.messages if "runs without" in line and "the fused head" not in line] == []
    tiny.logits(run.model, runs.PROBE)
    assert calls[-1]


def test_a_dense_config_of_a_family_with_experts_and_infinite_limits_trains_from_its_files(tmp_path, caplog):
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "shared_intermediate_size": 48,
    }
    sizes |= {"vocab_size": tiny.VOCABULARY, "mamba_n_heads": 4, "layer_types": ["attention", "mamba"]}
    config = transformers.AutoConfig.for_model(
        "granitemoehybrid", num_local_experts=0, router_aux_loss_coef=0.01, **sizes
    )
    folder = tiny.save(transformers.AutoModelForCausalLM.from_config(config), tmp_path / "base")
    assert "Infinity" in (tmp_path / "base/config.json").read_text()
    assert "aux_loss" not in runs.trained("SFT", folder, tmp_path / "run").state.log_history[0]
    assert "runs on the general path" in caplog.text
