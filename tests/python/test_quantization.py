"""Frozen weights in NF4, FP4 and block FP8, against bitsandbytes, TRL and PEFT."""

import json

import devices
import multi_rank
import peer
import peft
import pytest
import runs
import tiny
import torch
import traces
import transformers
import vision
from bitsandbytes import functional as bnb
from safetensors.torch import load_file, save_file
from test_cuda_values import check, short_case
from test_families import assert_same_run
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from burnish import BurnishError
from burnish.cli import main
from burnish.models import LoadOptions, ModelSource, load_model

pytestmark = pytest.mark.every_device

# With these widths a block of 64 spans rows, and a matrix has more than one block of nested scales.
WIDE = {"hidden_size": 96, "intermediate_size": 208}
SHAPES = {
    "llama": WIDE,
    "qwen2": WIDE,
    "gpt2": {},
    "phi3": {"intermediate_size": 80},
    "qwen3_moe": {"moe_intermediate_size": 48, "num_experts": 5},
    "qwen3_5_moe_text": {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 32},
}
LORA = {"r": 4, "target_modules": "all-linear"}
SAVING = {"save_strategy": "steps", "save_steps": 1}
formats = pytest.mark.parametrize("quant_type, nested", [("nf4", True), ("nf4", False), ("fp4", True)])


def four_bits(quant_type="nf4", nested=False, **more):
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=quant_type, bnb_4bit_use_double_quant=nested, **more
    )


def load(folder):
    return load_model(
        ModelSource.of(folder), LoadOptions(use_cpu=devices.use_cpu(), bf16=False, trainable=False)
    )


def dense_folder(folder, family="llama"):
    return tiny.save(traces.policy(family, **SHAPES[family]), folder / "dense")


def by_bitsandbytes(folder, config=None):
    given = {"quantization_config": config} if config else {}
    return AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **given)


def quantized_folder(folder, config, family="llama"):
    return tiny.save(by_bitsandbytes(dense_folder(folder, family), config), folder / "quantized")


def decoded_model(folder, engine):
    """The model in these files, with the values that the engine's quantised weights have."""
    module = AutoModelForCausalLM.from_pretrained(folder)
    for name, weight in engine.quantized_weights().items():
        module.get_parameter(name).data = weight.decode().cpu().contiguous()
    return module


def assert_same_adapter(found, expected):
    assert not any(expected.changes.pop(name).any() for name in expected.start.keys() - found.start.keys())
    assert_same_run(found, expected)


def all_codes(engine):
    weights = engine.quantized_weights().values()
    return {name: value.to("cpu", copy=True) for weight in weights for name, value in weight.stored().items()}


@formats
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_codes_equal_those_of_bitsandbytes(family, quant_type, nested, tmp_path):
    config = four_bits(quant_type, nested)
    theirs = load_file(f"{quantized_folder(tmp_path, config, family)}/model.safetensors")
    run = runs.trainer(
        "SFT", tmp_path / "dense", tmp_path / "run", peft_config=LORA, quantization_config=config
    )
    ours = all_codes(run.engine_model)
    assert {name for name in ours if name.endswith(".absmax")} == {
        name for name in theirs if name.endswith(".absmax")
    }
    for name, value in ours.items():
        if "quant_state" in name:
            assert json.loads(bytes(value.tolist())) == json.loads(bytes(theirs[name].tolist()))
        elif nested and name.endswith(".absmax"):
            # On a CPU, bitsandbytes sometimes takes the entry beside the nearest one.
            assert (value.int() - theirs[name].int()).abs().max() <= 1
            assert (value == theirs[name]).float().mean() > 0.9
        else:
            assert value.equal(theirs[name]), name


@formats
@pytest.mark.parametrize("storage", ["uint8", "bfloat16"])
def test_its_files_decode_exactly(quant_type, nested, storage, tmp_path):
    folder = quantized_folder(tmp_path, four_bits(quant_type, nested, bnb_4bit_quant_storage=storage))
    module, weights = by_bitsandbytes(folder), load(folder).engine.quantized_weights()
    assert len(weights) == 14
    for name, weight in weights.items():
        theirs = module.get_parameter(name)
        assert weight.decode().cpu().equal(bnb.dequantize_4bit(theirs.data, theirs.quant_state)), name


@pytest.mark.parametrize("kind, family", [("SFT", "llama"), ("DPO", "qwen2"), ("DPO", "gpt2")])
def test_qlora_equals_trl_from_the_same_file(kind, family, tmp_path):
    folder = quantized_folder(tmp_path, four_bits(nested=True), family)
    lora = {"peft_config": peft.LoraConfig(**LORA, task_type="CAUSAL_LM")}
    found = traces.ours(kind, folder, tmp_path / "ours", {}, **lora)
    settings = traces.settings(kind, {}) | {"use_cpu": True}
    expected = peer.theirs(
        kind, found, tmp_path / "theirs", settings, model=folder, train_dataset=runs.rows(kind), **lora
    )
    traces.assert_same(found, expected, peer.UNREPORTED)


@pytest.mark.parametrize("family", SHAPES)
def test_grpo_equals_that_on_the_decoded_weights_and_never_changes_the_base(family, tmp_path):
    folder, options = dense_folder(tmp_path, family), {"beta": 0.1}
    arguments = {"peft_config": LORA, "quantization_config": four_bits(nested=True)}
    before = runs.trainer("GRPO", folder, tmp_path / "run", **arguments).engine_model
    found = traces.ours("GRPO", folder, tmp_path / "run", options, **arguments)
    expected = traces.ours(
        "GRPO", decoded_model(folder, before), tmp_path / "decoded", options, peft_config=LORA
    )
    assert_same_adapter(found, expected)
    torch.testing.assert_close(all_codes(found.run.engine_model), all_codes(before), rtol=0, atol=0)
    names = before.quantized_weights()
    assert any(".experts." in name for name in names) == ("moe" in family)
    assert not any(name.endswith(("mlp.gate.weight", "lm_head.weight")) for name in names)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize("route", ["save_merged_model", "merge_and_unload", "PEFT's save"])
def test_an_adapter_is_merged_into_the_decoded_base(family, route, tmp_path):
    options = {"save_merged_model": route == "save_merged_model"}
    run = runs.trained(
        "SFT",
        dense_folder(tmp_path, family),
        tmp_path / "run",
        options,
        peft_config=LORA,
        quantization_config=four_bits(),
    )
    expected = run.engine_model.logits(runs.PROBE).cpu()
    runs.assert_computes_as(run.model, run)
    if route == "merge_and_unload":
        run.model = run.model.merge_and_unload()
    if route == "PEFT's save":
        run.model.merge_and_unload().save_pretrained(tmp_path / "out")
    else:
        run.save_model(tmp_path / "out")
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    found = tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), runs.PROBE)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-4)


def test_an_adapter_loads_in_peft_and_remembers_how_its_base_was_quantised(tmp_path, recwarn):
    folder, config = dense_folder(tmp_path), four_bits("fp4")
    run = runs.trained("SFT", folder, tmp_path / "run", peft_config=LORA, quantization_config=config)
    run.save_model()
    module = peft.PeftModel.from_pretrained(by_bitsandbytes(folder, config), tmp_path / "run")
    assert not [each for each in recwarn if "Unexpected" in str(each.message)]
    # In evaluation mode, bitsandbytes rounds to bfloat16 on some processors.
    expected = run.engine_model.logits(runs.PROBE).cpu()
    torch.testing.assert_close(tiny.logits(module.train(), runs.PROBE), expected, rtol=1e-4, atol=1e-4)
    assert load(str(tmp_path / "run")).engine.logits(runs.PROBE).cpu().equal(expected)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_model_that_bitsandbytes_loaded_trains_in_place(is_wrapped, tmp_path):
    folder, config = (
        tiny.save(tiny.model(hidden_size=64, intermediate_size=128), tmp_path / "dense"),
        four_bits(),
    )
    module = peft.prepare_model_for_kbit_training(by_bitsandbytes(folder, config))
    lora = peft.LoraConfig(**LORA, task_type="CAUSAL_LM")
    given = (
        {"model": peft.get_peft_model(module, lora)} if is_wrapped else {"model": module, "peft_config": lora}
    )
    run = runs.trained("SFT", folder=tmp_path / "run", options={"model_impl": "burnish"}, **given)
    expected, name = run.engine_model.logits(runs.PROBE).cpu(), "model.layers.0.mlp.up_proj.weight"
    codes = run.engine_model.quantized_weights()[name].stored()[name]
    assert module.model.layers[0].mlp.up_proj.weight.data_ptr() == codes.data_ptr()
    torch.testing.assert_close(tiny.logits(run.model.train(), runs.PROBE), expected, rtol=1e-4, atol=1e-4)
    tiny.logits(
        run.model.eval(), runs.PROBE
    )  # bitsandbytes may repack its weights, which must not reach the engine.
    run.save_model()
    assert json.loads((tmp_path / "run/adapter_config.json").read_text())["base_model_name_or_path"] == folder
    assert load(str(tmp_path / "run")).engine.logits(runs.PROBE).cpu().equal(expected)


def test_a_base_whose_codes_are_not_those_of_its_files_is_saved_with_the_adapter(tmp_path):
    module = by_bitsandbytes(dense_folder(tmp_path), four_bits())
    module.model.layers[1].mlp.up_proj.weight.data[:8] += 1
    run = runs.trained("SFT", module, tmp_path / "run", peft_config=LORA)
    run.save_model()
    runs.assert_computes_as(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run"), run)


@pytest.mark.parametrize("is_stored", [False, True])
def test_skipped_modules_stay_as_they_are(is_stored, tmp_path):
    config = four_bits(llm_int8_skip_modules=["lm_head", "model.layers.1.mlp", "k_proj", r".*\.0\..*o_proj"])
    folder = quantized_folder(tmp_path, config)
    source, arguments = (folder, {}) if is_stored else (tmp_path / "dense", {"quantization_config": config})
    engine = runs.trainer("SFT", source, tmp_path / "run", peft_config=LORA, **arguments).engine_model
    stored = {
        name.removesuffix(".absmax")
        for name in load_file(f"{folder}/model.safetensors")
        if name.endswith(".absmax")
    }
    assert engine.quantized_weights().keys() == stored
    assert len(stored) == 8


def test_what_the_kernels_cannot_hold_is_decoded_as_it_loads(tmp_path):
    """These are a quantised head, and rows of 72 weights."""
    dense = tiny.save(tiny.model(), tmp_path / "dense")
    module = by_bitsandbytes(dense, four_bits(llm_int8_skip_modules=["q_proj"]))
    engine = load(tiny.save(module, tmp_path / "quantized")).engine
    assert {"lm_head.weight", "model.layers.0.mlp.down_proj.weight"} <= engine.parameters().keys()
    expected = tiny.logits(module.train(), runs.PROBE)
    torch.testing.assert_close(engine.logits(runs.PROBE).cpu(), expected, rtol=1e-4, atol=1e-4)


def test_a_quantised_vision_tower_is_kept(tmp_path):
    loader = transformers.AutoModelForImageTextToText
    dense = tiny.save(vision.nested("gemma3"), tmp_path / "dense")
    module = loader.from_pretrained(dense, quantization_config=four_bits(), device_map="cpu")
    folder = tiny.save(module, tmp_path / "quantized")
    for given in (folder, module):
        arguments = {"peft_config": LORA, "processing_class": tiny.tokenizer()}
        run = runs.trained("SFT", given, tmp_path / "run", {"save_merged_model": True}, **arguments)
        run.save_model()
        saved, report = loader.from_pretrained(tmp_path / "run", output_loading_info=True)
        assert not any(report.values())
        runs.assert_computes_as(saved, run)


def fp8_folder(folder, family, **shape):
    """Returns a checkpoint in block FP8, and the model with its decoded weights."""
    path = tiny.save(traces.policy(family, **shape), folder / "fp8")
    tensors, decoded = load_file(f"{path}/model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        scales = torch.rand(-(-rows // 128), -(-columns // 128)) / 100 + 0.004
        each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        tensors[name], tensors[f"{name}_scale_inv"] = (tensors[name] / each).to(torch.float8_e4m3fn), scales
        decoded[name] = tensors[name].float() * each
    save_file(load_file(f"{path}/model.safetensors") | decoded, f"{path}/model.safetensors", {"format": "pt"})
    module = AutoModelForCausalLM.from_pretrained(path)
    module = AutoModelForCausalLM.from_pretrained(tiny.save(module, folder / "decoded"))
    save_file(tensors, folder / "fp8/new", {"format": "pt"})
    (folder / "fp8/new").replace(folder / "fp8/model.safetensors")
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    config = json.loads((folder / "fp8/config.json").read_text()) | {"quantization_config": quantization}
    (folder / "fp8/config.json").write_text(json.dumps(config))
    return path, module


@pytest.mark.parametrize(
    "family, shape, lora",
    [
        ("qwen3", {"intermediate_size": 272}, LORA),
        ("qwen3_moe", {"moe_intermediate_size": 144}, LORA),
        ("qwen3", {}, None),
    ],
)
def test_block_fp8_equals_its_decoded_weights(family, shape, lora, tmp_path):
    folder, module = fp8_folder(tmp_path, family, **shape)
    found = traces.ours("GRPO", folder, tmp_path / "run", {}, peft_config=lora)
    assert bool(found.run.engine_model.quantized_weights()) == bool(lora)
    assert_same_adapter(found, traces.ours("GRPO", module, tmp_path / "other", {}, peft_config=lora))


@pytest.mark.parametrize(
    "layout", [{"fsdp": "full_shard offload"}, {"pipeline_parallel_degree": 2}], ids=["sharded", "pipelined"]
)
def test_ranks_quantise_their_own_parts(layout, launch, tmp_path):
    case = multi_rank.Case("GRPO", quantized_folder(tmp_path, four_bits()), lora=True)
    multi_rank.check(launch(2), case, tmp_path / "stored", layout)
    loading = {"model_init_kwargs": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}}
    dense = multi_rank.Case("GRPO", str(tmp_path / "dense"), lora=True)
    outcomes = launch(2).run(multi_rank.train, dense, str(tmp_path / "run"), layout | loading)
    multi_rank.assert_same(outcomes[0], multi_rank.alone(case))


def merge_on_ranks(folder, output):
    options = {"fsdp": "full_shard", "save_merged_model": True}
    run = runs.trained(
        "SFT", folder, output, options, peft_config=LORA, quantization_config=four_bits(nested=True)
    )
    run.save_model()
    return tiny.logits(run.gather_model(), runs.PROBE)


def test_a_sharded_model_is_gathered_and_merged(launch, tmp_path):
    gathered, _ = launch(2).run(merge_on_ranks, dense_folder(tmp_path, "qwen3_moe"), str(tmp_path / "run"))
    saved = tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path / "run"), runs.PROBE)
    torch.testing.assert_close(saved, gathered, rtol=1e-4, atol=1e-4)


def test_qlora_on_the_stand_in_equals_its_cpu_run(cuda, tmp_path):
    case = short_case("GRPO", quantized_folder(tmp_path, four_bits(nested=True), "phi3"), lora=True)
    counts = check(cuda, case, tmp_path / "run")
    assert counts.graph_launches > 0
    assert any("QuantizedLinear" in name for name in counts.kernels)


def test_a_run_resumes_only_on_the_same_base(tmp_path):
    folder = dense_folder(tmp_path)

    def trainer(name, config):
        return runs.trainer(
            "DPO", folder, tmp_path / name, SAVING, peft_config=LORA, quantization_config=config
        )

    first, second = trainer("first", four_bits()), trainer("second", four_bits())
    first.train()
    second.train(str(tmp_path / "first/checkpoint-1"))
    assert not runs.changed(runs.weights(first), runs.weights(second))
    for config in (None, four_bits("fp4")):
        with pytest.raises(BurnishError, match="other weights"):
            trainer("third", config).train(str(tmp_path / "first/checkpoint-1"))


def test_the_command_takes_trls_flags(tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, runs.TEXTS)))
    words = f"sft --model_name_or_path {dense_folder(tmp_path)} --dataset_name {tmp_path}/rows.jsonl"
    flags = "--max_steps 1 --use_peft --load_in_4bit --use_bnb_nested_quant --optim paged_adamw_8bit"
    assert main(f"{words} {flags} --output_dir {tmp_path}/run".split()) == 0
    stored = all_codes(load(str(tmp_path / "run")).engine)
    assert {"model.layers.0.mlp.up_proj.weight.nested_absmax"} <= stored.keys()
    assert any(name.endswith("bitsandbytes__nf4") for name in stored)


@pytest.mark.parametrize(
    "options, arguments, message",
    [
        ({}, {"quantization_config": four_bits(), "peft_config": None}, "only through an adapter"),
        ({}, {"quantization_config": {"load_in_8bit": True}}, "load_in_8bit is not supported"),
        ({}, {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quant_method gptq"),
        (
            {},
            {"quantization_config": {"load_in_4bit": True, "bnb_4bit_type": "nf4"}},
            "unknown.*bnb_4bit_type",
        ),
        ({}, {"quantization_config": four_bits("int4")}, "must be nf4 or fp4"),
        ({"model_impl": "transformers"}, {"quantization_config": four_bits()}, "needs the native path"),
        (
            {"model_init_kwargs": {"quantization_config": four_bits()}},
            {"quantization_config": four_bits()},
            "once",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, arguments, message, model_folder, tmp_path):
    with pytest.raises(BurnishError, match=message):
        runs.trainer("SFT", model_folder(), tmp_path, options, **{"peft_config": LORA} | arguments)


@pytest.mark.parametrize(
    "suffix, value, message",
    [
        (".absmax", torch.ones(3), "absmax has 3 elements"),
        (".quant_map", None, "have no .*quant_map"),
        ("", torch.zeros(5, 1, dtype=torch.uint8), "too few bytes"),
        (
            ".quant_state.bitsandbytes__nf4",
            torch.tensor([*b'{"shape": [208, 96], "blocksize": 128}']).byte(),
            "blocks of 64",
        ),
    ],
)
def test_a_damaged_checkpoint_is_refused(suffix, value, message, tmp_path):
    folder = quantized_folder(tmp_path, four_bits())
    tensors = load_file(f"{folder}/model.safetensors") | {f"model.layers.0.mlp.up_proj.weight{suffix}": value}
    save_file(
        {name: one.clone() for name, one in tensors.items() if one is not None}, f"{folder}/model.safetensors"
    )
    with pytest.raises(BurnishError, match=message):
        load(folder)


def assert_reloads(run):
    run.save_model()
    found = load(run.args.output_dir).engine.logits(runs.PROBE)
    torch.testing.assert_close(found, run.engine_model.logits(runs.PROBE), rtol=1e-5, atol=1e-5)


def test_the_record_of_the_base_passes_to_a_second_trainer_and_can_be_overridden(tmp_path):
    folder = dense_folder(tmp_path)
    first = runs.trained("SFT", folder, tmp_path / "sft", peft_config=LORA, quantization_config=four_bits())
    first.model.load_state_dict(first.model.state_dict())
    assert_reloads(runs.trained("DPO", first.model, tmp_path / "dpo"))
    assert not (tmp_path / "dpo/base_model").exists()
    plain = runs.trainer(
        "SFT", tmp_path / "dpo", tmp_path / "run", {"model_init_kwargs": {"quantization_config": None}}
    )
    assert not plain.engine_model.quantized_weights()


def test_experts_that_bitsandbytes_left_alone_are_not_quantised_when_the_adapter_is_loaded(tmp_path):
    module = by_bitsandbytes(dense_folder(tmp_path, "qwen3_moe"), four_bits())
    assert_reloads(runs.trained("SFT", module, tmp_path / "run", peft_config={"target_modules": ["q_proj"]}))


def test_dora_on_a_model_that_bitsandbytes_loaded(tmp_path):
    module = by_bitsandbytes(dense_folder(tmp_path), four_bits())
    module = peft.get_peft_model(module, peft.LoraConfig(**LORA, use_dora=True, task_type="CAUSAL_LM"))
    run = runs.trained("SFT", module, tmp_path / "run")
    expected = tiny.logits(module.train(), runs.PROBE)
    torch.testing.assert_close(run.engine_model.logits(runs.PROBE).cpu(), expected, rtol=1e-4, atol=1e-4)
    assert_reloads(run)


def test_a_notice_says_when_the_base_differs_from_what_a_script_expects(tmp_path, caplog):
    config = four_bits(llm_int8_skip_modules=["mlp"])
    run = runs.trained(
        "SFT", dense_folder(tmp_path), tmp_path / "run", peft_config=LORA, quantization_config=config
    )
    assert "lacks lm_head" in caplog.text
    run.model.merge_adapter()
    run.model.unmerge_adapter()
    assert_reloads(run)
    assert "held and saved decoded" in caplog.text
