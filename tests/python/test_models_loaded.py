"""The native path takes a loaded model only if that is exactly what it computes."""

import copy
import functools
import types

import peft
import pytest
import runs
import tiny
import torch
import transformers
from accelerate import hooks as accelerate_hooks
from test_models import assert_same_logits, load
from torch.nn.utils import parametrizations, prune
from transformers.models.llama import modeling_llama as llama

from burnish import BurnishError
from burnish.models import is_supported

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::FutureWarning")


def mlp(model):
    return model.model.layers[1].mlp


def doubled(module, inputs, output):
    return output * 2


def halved(forward):
    @functools.wraps(forward)
    def wrapper(*arguments, **keywords):
        return forward(*arguments, **keywords) / 2

    return wrapper


def adapted(**settings):
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM", **settings)
    return tiny.randomise(peft.get_peft_model(tiny.model(), config)).eval()


class OwnForward(transformers.LlamaForCausalLM):
    def forward(self, *arguments, **keywords):
        return super().forward(*arguments, **keywords)


class OwnLoss(transformers.LlamaForCausalLM):
    def loss_function(self, **_):
        return 0


class WithHelpers(transformers.LlamaForCausalLM):
    def describe(self):
        return "mine"

    def save_pretrained(self, *arguments, **keywords):
        return super().save_pretrained(*arguments, **keywords)


CHANGES = {
    "layers.1.mlp has the forward hook doubled": lambda m: mlp(m).register_forward_hook(doubled),
    "the model has the forward pre-hook": lambda m: m.register_forward_pre_hook(lambda *_: None),
    "backward hook": lambda m: mlp(m).register_full_backward_hook(lambda *_: None),
    "backward pre-hook": lambda m: mlp(m).register_full_backward_pre_hook(lambda *_: None),
    "lm_head.weight has the gradient hook": lambda m: m.lm_head.weight.register_hook(lambda g: g * 0),
    "norm.weight has the gradient hook": lambda m: m.model.norm.weight.register_post_accumulate_grad_hook(
        print
    ),
    "embed_tokens has the forward hook": lambda m: m.model.embed_tokens.register_forward_hook(
        lambda module, inputs, output: output.requires_grad_(True) * 2
    ),
    "accelerate hook ModelHook": lambda m: accelerate_hooks.add_hook_to_module(
        mlp(m), accelerate_hooks.ModelHook()
    ),
    "parametrization": lambda m: parametrizations.weight_norm(mlp(m).up_proj),
    "L1Unstructured": lambda m: prune.l1_unstructured(mlp(m).up_proj, "weight", 0.5),
    "OwnForward.forward is overridden": lambda m: setattr(m, "__class__", OwnForward),
    "OwnLoss.loss_function is overridden": lambda m: setattr(m, "__class__", OwnLoss),
    "mlp has its forward replaced by wrapper": lambda m: setattr(mlp(m), "forward", halved(mlp(m).forward)),
    "mlp has its forward replaced by LlamaMLP": lambda m: setattr(
        mlp(m), "forward", m.model.layers[0].mlp.forward
    ),
    "forward replaced by (decorate_context|no_grad)": lambda m: setattr(
        mlp(m), "forward", torch.no_grad()(mlp(m).forward)
    ),
    "forward replaced by partial": lambda m: setattr(
        m, "forward", functools.partial(m.forward, logits_to_keep=1)
    ),
    "act_fn is a GELU": lambda m: setattr(mlp(m), "act_fn", torch.nn.GELU()),
    "mlp is a Identity": lambda m: setattr(m.model.layers[1], "mlp", torch.nn.Identity()),
    "lm_head is a Sequential": lambda m: setattr(
        m, "lm_head", torch.nn.Sequential(m.lm_head, torch.nn.Tanh())
    ),
    "lm_head.bias is an extra": lambda m: setattr(m, "lm_head", torch.nn.Linear(32, tiny.VOCABULARY)),
    "gain is an extra": lambda m: setattr(m, "gain", torch.nn.Parameter(torch.ones(1))),
    "layers has no module 1": lambda m: m.model.layers.pop(1),
    "layers has the extra module 2": lambda m: m.model.layers.append(m.model.layers[0]),
    "same parameter": lambda m: setattr(mlp(m).up_proj, "weight", mlp(m).gate_proj.weight),
    "meta device": lambda m: mlp(m).to("meta"),
    "variance_epsilon=0.1": lambda m: setattr(m.model.norm, "variance_epsilon", 0.1),
    "scaling=1.0": lambda m: setattr(m.model.layers[0].self_attn, "scaling", 1.0),
    "is_causal=False": lambda m: setattr(m.model.layers[0].self_attn, "is_causal", False),
    "max_norm": lambda m: setattr(m.model.embed_tokens, "max_norm", 1.0),
    "has another inv_freq": lambda m: m.model.rotary_emb.inv_freq.data.mul_(0.99),
    "custom loss_function": lambda m: setattr(m, "loss_function", lambda **_: 0),
    "model has a custom loss": lambda m: setattr(m, "loss_type", "ForMaskedLM"),
    "config gives 0.1": lambda m: setattr(m.config, "rms_norm_eps", 0.1),
    "config's rope_parameters": lambda m: setattr(
        m.config, "rope_parameters", m.config.rope_parameters | {"rope_theta": 5.0}
    ),
    "config gives \\[8, 32\\]": lambda m: setattr(m.config, "intermediate_size", 8),
    "hidden_act": lambda m: setattr(m.config, "hidden_act", "relu"),
}


@pytest.mark.parametrize("named", CHANGES)
def test_a_change_is_refused_by_name_before_or_after_loading(named, model_folder):
    model, live = tiny.model(), load(model_folder())
    assert not live.is_outdated()
    for changed in (model, live.module):
        CHANGES[named](changed)
    assert not is_supported(model)
    with pytest.raises(BurnishError, match=named):
        load(model)
    with pytest.raises(BurnishError, match=named):
        live.is_outdated()


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (llama.LlamaMLP, "forward", halved(llama.LlamaMLP.forward)),
        (llama.LlamaRMSNorm, "forward", torch.nn.RMSNorm.forward),
        (torch.nn.Linear, "forward", halved(torch.nn.Linear.forward)),
        (llama, "rotate_half", lambda x: x),
        (llama, "LlamaMLP", type("FusedMLP", (llama.LlamaMLP,), {})),
    ],
    ids=["wrapped", "borrowed", "torch", "function", "class"],
)
def test_patched_library_code_is_refused_however_the_model_is_given(
    owner, name, replacement, model_folder, monkeypatch
):
    model, live, folder = tiny.model(), load(tiny.model()), model_folder()
    live.share_weights()
    monkeypatch.setattr(owner, name, replacement)
    for attempt in (lambda: load(model), lambda: load(folder), live.is_outdated):
        with pytest.raises(BurnishError, match=f"{name} is patched"):
            attempt()


def test_a_global_hook_is_refused(model_folder):
    folder = model_folder()
    with (
        torch.nn.modules.module.register_module_forward_hook(doubled),
        pytest.raises(BurnishError, match="global"),
    ):
        load(folder)


def test_an_attention_function_of_ones_own_is_refused(monkeypatch):
    functions = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(functions, "mine", halved(functions["sdpa"]))
    with pytest.raises(BurnishError, match="attn_implementation is 'mine'"):
        load(tiny.model(attn_implementation="mine"))
    monkeypatch.setitem(functions, "sdpa", functions["mine"])
    with pytest.raises(BurnishError, match="'sdpa' is replaced"):
        load(tiny.model())


def own_input_hook(module, input, output):
    output.requires_grad_(True)


def with_own_head(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())


HARMLESS = {
    "input hook": lambda m: m.enable_input_require_grads(),
    "own input hook": lambda m: m.get_input_embeddings().register_forward_hook(own_input_hook),
    "checkpointing": lambda m: m.gradient_checkpointing_enable(),
    "recorded outputs": lambda m: m(torch.tensor([[1, 2]]), output_hidden_states=True),
    "removed hook": lambda m: m.register_forward_hook(doubled).remove(),
    "device hook": lambda m: accelerate_hooks.attach_align_device_hook(m, execution_device="cpu"),
    "autocast": lambda m: setattr(
        m, "forward", types.MethodType(torch.autocast("cpu", enabled=False)(type(m).forward), m)
    ),
    "cast": lambda m: m.half().float(),
    "resized": lambda m: m.resize_token_embeddings(tiny.VOCABULARY + 3, mean_resizing=False),
    "eager": lambda m: m.set_attn_implementation("eager"),
    "notes": lambda m: vars(m).update(note=torch.ones(2)) or m.add_module("criterion", torch.nn.MSELoss()),
    "config": lambda m: m.config.update({"use_cache": False, "pad_token_id": 2, "own_key": 1}),
    "untied": with_own_head,
}


@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_what_is_harmless_is_accepted(family, name):
    model = tiny.model(family)
    HARMLESS[name](model)
    # Casting rounds RoPE's frequencies, which the engine keeps exact.
    expected = tiny.model(family) if name == "cast" else copy.deepcopy(model)
    expected.load_state_dict(model.state_dict())
    live = load(model)
    live.share_weights()
    assert_same_logits(live, expected)
    assert live.engine.tied == (name != "untied")
    assert not live.is_outdated()


def test_a_subclass_with_helpers_and_compiled_wrappers_are_accepted_and_trained(tokenizer, tmp_path):
    model = tiny.model()
    model.__class__ = WithHelpers
    mlp(model).act_fn = torch.nn.SiLU()
    layer = model.model.layers[0]
    layer.mlp = torch.compile(layer.mlp, backend="eager")
    layer.self_attn.forward = torch.compile(layer.self_attn.forward, backend="eager")
    compiled = torch.compile(model, backend="eager")
    run = runs.trained("SFT", compiled, tmp_path, processing_class=tokenizer)
    with torch.compiler.set_stance("force_eager"):
        runs.assert_computes_as(compiled, run)
        assert not torch.allclose(tiny.logits(compiled, runs.PROBE), tiny.logits(tiny.model(), runs.PROBE))


@pytest.mark.parametrize("lora", [None, {"lora_dropout": 0.1}])
def test_a_model_that_trl_trained_is_accepted(lora, tokenizer, tmp_path):
    import datasets
    import trl

    args = trl.DPOConfig(
        str(tmp_path), max_steps=1, use_cpu=True, bf16=True, save_strategy="no", report_to=[]
    )
    theirs = trl.DPOTrainer(
        adapted(**lora) if lora else tiny.model(),
        None if lora else tiny.model(),
        args=args,
        train_dataset=datasets.Dataset.from_list(runs.PAIRS),
        processing_class=tokenizer,
    )
    theirs.train()
    if lora:
        theirs.model.delete_adapter("ref")
    expected = adapted() if lora else tiny.model()
    expected.load_state_dict(theirs.model.state_dict())
    live = load(theirs.model)
    assert_same_logits(live, expected)
    assert not lora or live.lora.lora_dropout == 0  # as TRL's disable_dropout left it


def test_trls_wrapper_does_not_hide_a_patch():
    from trl.trainer.utils import add_fused_lm_head

    model = tiny.model()
    model.forward = halved(model.forward)
    add_fused_lm_head(model)
    with pytest.raises(BurnishError, match="forward replaced"):
        load(model)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda m: mlp(m.base_model.model).up_proj.scaling.update(default=3.0), "up_proj has scaling"),
        (lambda m: m.base_model.disable_adapter_layers(), "disable_adapters=True"),
        (lambda m: setattr(m.peft_config["default"], "lora_alpha", 1), "scaling"),
        (lambda m: m.register_forward_hook(doubled), "the model has the forward hook"),
        (lambda m: setattr(m, "forward", halved(m.forward)), "forward replaced"),
        (lambda m: mlp(m.base_model.model).up_proj.lora_A.default.register_forward_hook(doubled), "lora_A"),
        (lambda m: setattr(mlp(m.base_model.model).up_proj.lora_dropout.default, "p", 0.5), "lora_dropout"),
    ],
)
def test_a_changed_peft_model_is_refused(change, named):
    model, live = adapted(lora_dropout=0.1), load(adapted(lora_dropout=0.1))
    live.share_weights()
    change(model)
    change(live.module)
    for attempt in (lambda: load(model), live.is_outdated):
        with pytest.raises(BurnishError, match=named):
            attempt()


def test_an_adapter_of_another_name_and_one_added_by_transformers():
    config = peft.LoraConfig(target_modules=["q_proj"])
    named, added = peft.get_peft_model(tiny.model(), config, adapter_name="mine"), tiny.model()
    added.add_adapter(copy.deepcopy(config))
    for model in (named, added):
        assert_same_logits(load(tiny.randomise(model)), model)


def test_a_config_value_that_transformers_reads_at_each_call_is_followed(model_folder, tmp_path):
    run = runs.trainer("SFT", model_folder("mistral"), tmp_path)
    engine = run.engine_model
    run.model.config.use_cache = False
    run.model.train()
    assert run.engine_model is engine
    run.model.config.sliding_window = 2
    runs.assert_computes_as(tiny.model("mistral", sliding_window=2), run)


@pytest.mark.parametrize(
    ("kind", "role"), [("SFT", "model"), ("DPO", "ref_model"), ("PPO", "value_model"), ("PRIME", "prm_model")]
)
def test_every_model_of_a_trainer_is_checked(kind, role, model_folder, tmp_path):
    hooked = tiny.classifier() if role == "value_model" else tiny.model()
    mlp(hooked).register_forward_hook(doubled)
    arguments = {"model": model_folder(), role: hooked, "processing_class": tiny.tokenizer()}
    with pytest.raises(BurnishError, match="forward hook doubled"):
        runs.trainer(kind, folder=tmp_path, options={"model_impl": "burnish"}, **arguments)


def test_a_hook_added_to_the_trainers_model_stops_training_until_it_is_removed(model_folder, tmp_path):
    run = runs.trainer("SFT", model_folder(), tmp_path, {"model_impl": "burnish"})
    with mlp(run.model).register_forward_hook(doubled), pytest.raises(BurnishError, match="forward hook"):
        run.train()
    assert run.train().global_step == 2


def test_a_reward_model_with_a_hook_is_run_by_transformers(tokenizer):
    from burnish import GRPOConfig
    from burnish.rewards.classifier import RewardModel

    model, args = tiny.classifier(), GRPOConfig(use_cpu=True, bf16=False)
    plain = RewardModel(model, tokenizer, args)(["The sky"], [" is blue."])
    model.score.register_forward_hook(doubled)
    assert RewardModel(model, tokenizer, args)(["The sky"], [" is blue."]) == pytest.approx(
        [2 * plain[0]], rel=1e-4
    )


def test_a_reward_model_with_another_kind_of_adapter_is_left_to_transformers():
    config = peft.LoraConfig(target_modules=["q_proj"], lora_bias=True, task_type="SEQ_CLS")
    assert not is_supported(peft.get_peft_model(tiny.classifier(), config))


def test_dropout_that_a_script_set_is_noticed():
    model = tiny.model()
    assert not load(model).source.has_dropout and not load(adapted(lora_dropout=0.1)).source.has_dropout
    model.model.layers[0].self_attn.attention_dropout = 0.1
    assert load(model).source.has_dropout


def test_freezing_is_followed_without_loading_again(model_folder):
    live = load(model_folder())
    live.module.model.norm.requires_grad_(False)
    assert live.is_outdated()
    live.sync_frozen()
    assert live.frozen == {"model.norm.weight"} and not live.is_outdated()
    live.module.requires_grad_(True)
    live.sync_frozen()
    assert not live.frozen and not live.is_outdated()
    for flag in (False, True):
        live.module.model.norm.requires_grad_(flag)
        live.sync_frozen()
    assert not live.frozen
    live.set_frozen({"lm_head.weight": True})
    assert not live.module.lm_head.weight.requires_grad and not live.is_outdated()
