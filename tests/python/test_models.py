"""Models in the engine compute what transformers computes, from wherever they are loaded."""

import json
import shutil
from pathlib import Path
from unittest import mock

import devices
import huggingface_hub
import pytest
import tiny
import torch
from huggingface_hub import errors as hub
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from burnish import BurnishError
from burnish.models import EngineModel, LoadOptions, ModelSource, is_supported, load_classifier

pytestmark = pytest.mark.every_device

# Longer than Mistral's window and than the context from which Llama 3's RoPE is scaled.
TOKENS = torch.randint(3, tiny.VOCABULARY, (80,), generator=torch.Generator().manual_seed(0)).tolist()


def load(model, init_kwargs=None, *, bf16=False, fused=True, trainable=True, **options):
    placement = LoadOptions(
        use_cpu=devices.use_cpu(), bf16=bf16, use_fused_kernels=fused, trainable=trainable
    )
    return EngineModel(ModelSource.of(model, init_kwargs), placement, **options)


def assert_same_logits(live, module, tokens=TOKENS):
    torch.testing.assert_close(
        live.engine.logits(tokens).cpu(), tiny.logits(module, tokens), rtol=1e-4, atol=1e-4
    )


def assert_same_greedy_tokens(live, module, prompt, length):
    options = {"temperature": 0, "num_generations": 1, "max_completion_length": length}
    assert live.engine.generate([prompt], json.dumps(options)) == [tiny.greedy(module, prompt, length)]


def edited_copy(folder, tmp_path, **values):
    copy = Path(shutil.copytree(folder, tmp_path / "edited"))
    config = copy / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | values))
    return copy


@pytest.mark.parametrize("fused", [True, False])
def test_logits_and_greedy_tokens_equal_transformers(family, fused, model_folder):
    live, module = load(model_folder(family), fused=fused), tiny.model(family)
    assert_same_logits(live, module)
    assert_same_greedy_tokens(live, module, TOKENS[:9], 24)


@pytest.mark.parametrize(
    ("family", "values"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}, "rms_norm_eps": 0.1}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("qwen3", {"tie_word_embeddings": False, "attention_bias": True}),
        ("mistral", {"sliding_window": None, "head_dim": 12}),
        ("gpt2", {"tie_word_embeddings": False, "n_inner": 50}),
    ],
)
def test_a_loaded_model_with_other_config_values(family, values):
    assert_same_logits(load(tiny.model(family, **values)), tiny.model(family, **values))


def test_sharded_files(tmp_path):
    folder = tiny.save(tiny.model(), tmp_path, max_shard_size="30KB")
    shards = sorted(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 2
    assert_same_logits(load(folder), tiny.model())
    shards[1].unlink()
    with pytest.raises(BurnishError, match=shards[1].name):
        load(folder)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models_equal_transformers(name):
    if huggingface_hub.is_offline_mode() and not huggingface_hub.try_to_load_from_cache(name, "config.json"):
        pytest.skip("the hub is offline, and the model is not in its cache")
    prompt = AutoTokenizer.from_pretrained(name)("The capital of France is Paris, and that of Peru")[
        "input_ids"
    ]
    live, module = load(name, trainable=False), AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    assert_same_logits(live, module, prompt)
    assert_same_greedy_tokens(live, module, prompt, 8)


def test_bfloat16_is_as_close_to_float32_as_transformers(family, model_folder):
    folder, exact = model_folder(family), tiny.logits(tiny.model(family), TOKENS)
    theirs = tiny.logits(AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16"), TOKENS)
    ours = load(folder, bf16=True).engine.logits(TOKENS).cpu()
    assert 0 < (ours - exact).norm() <= 1.1 * (theirs - exact).norm()


def test_the_module_and_the_engine_share_one_copy(family, model_folder):
    live = load(model_folder(family))
    views = live.engine.parameters()
    addresses = {name: value.data_ptr() for name, value in live.module.named_parameters()}
    assert addresses == {name: view.data_ptr() for name, view in views.items()}
    assert_same_logits(live, tiny.model(family))
    tiny.randomise(live.module, seed=5)
    assert_same_logits(live, tiny.model(family, seed=5))
    assert_same_logits(live, live.module)


def test_a_head_that_differs_in_the_files_stays_untied(model_folder, tmp_path):
    live = load(edited_copy(model_folder(), tmp_path, tie_word_embeddings=True))
    assert_same_logits(live, tiny.model())
    assert_same_logits(live, live.module)


def test_added_tokens_grow_the_embedding_from_its_mean(family, model_folder):
    live, old = load(model_folder(family), tokens=tiny.VOCABULARY + 3), tiny.model(family)
    for side in ("get_input_embeddings", "get_output_embeddings"):
        table = getattr(old, side)().weight
        expected = torch.cat([table, table.mean(0).expand(3, -1)])
        torch.testing.assert_close(getattr(live.module, side)().weight.cpu(), expected)
    assert_same_logits(live, live.module, [5, tiny.VOCABULARY + 2, 7])


@pytest.mark.parametrize("loaded", [False, True])
def test_a_classifier_scores_as_in_transformers(family, loaded, classifier_folder):
    module, sequences = tiny.classifier(family, num_labels=3), [TOKENS[:20], TOKENS[20:23]]
    engine = load_classifier(
        module if loaded else classifier_folder(family, 3), use_cpu=devices.use_cpu(), bf16=False
    )
    expected = torch.stack([tiny.logits(module, sequence) for sequence in sequences])
    torch.testing.assert_close(engine.scores(sequences).cpu(), expected, rtol=1e-4, atol=1e-4)


def test_a_language_model_is_not_a_reward_model_and_the_reverse(model_folder, classifier_folder):
    with pytest.raises(BurnishError, match="no score head"):
        load_classifier(model_folder(), use_cpu=devices.use_cpu(), bf16=False)
    with pytest.raises(BurnishError, match="is a sequence classifier"):
        load(classifier_folder())


def test_model_init_kwargs_override_the_config(model_folder):
    kwargs = {"sliding_window": 3, "attn_implementation": "flash_attention_2", "quantization_config": None}
    assert_same_logits(load(model_folder("mistral"), kwargs), tiny.model("mistral", sliding_window=3))


@pytest.mark.parametrize("kwargs", [{"load_in_8bit": True}, {"hiden_size": 3}, {"dtype": "int8"}])
def test_bad_model_init_kwargs_are_named(kwargs, model_folder):
    with pytest.raises(BurnishError, match=next(iter(kwargs))):
        load(model_folder(), kwargs)


@pytest.mark.parametrize(
    ("family", "values", "named"),
    [
        ("llama", {"model_type": "gemma2"}, "gemma2"),
        ("llama", {"model_type": "home_made"}, "home_made"),
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", {"rope_parameters": {"rope_type": "proportional", "rope_theta": 1e4}}, "proportional"),
        ("qwen2", {"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"intermediate_size": 8}, "gate_proj"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, values, named, model_folder, tmp_path):
    with pytest.raises(ValueError, match=named):
        load(edited_copy(model_folder(family), tmp_path, **values))


def test_is_supported(family):
    assert is_supported(tiny.config(family))
    assert not is_supported(AutoConfig.for_model("distilbert"))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(name, model_folder, tmp_path):
    file = edited_copy(model_folder(), tmp_path) / name
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(ValueError, match=name):
        load(file.parent)
    file.unlink()
    with pytest.raises(BurnishError, match=f"has no {name}"):
        load(file.parent)


def test_a_path_that_does_not_exist(tmp_path):
    with pytest.raises(BurnishError, match="neither a folder nor a hub id"):
        load(tmp_path / "absent")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (hub.GatedRepoError("", response=mock.MagicMock()), "gated.*hf auth login"),
        (hub.RepositoryNotFoundError("", response=mock.MagicMock()), "nor a model on the hub"),
        (hub.RevisionNotFoundError("", response=mock.MagicMock()), "no such revision"),
        (hub.LocalEntryNotFoundError(""), "cannot be reached"),
    ],
)
def test_the_hubs_refusals_are_explained(error, message, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=error))
    with pytest.raises(BurnishError, match=f"'some/model'.*{message}"):
        load("some/model")


def test_the_revision_reaches_every_download(model_folder, monkeypatch):
    def download(repository, filename, revision, **_):
        assert (repository, revision) == ("some/model", "v2")
        if not (path := Path(model_folder(), filename)).exists():
            raise hub.RemoteEntryNotFoundError("", response=mock.MagicMock())
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_same_logits(load("some/model", {"revision": "v2"}), tiny.model())
