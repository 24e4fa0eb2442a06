"""Finds calls that an accelerator would reject, by recording every ATen operator that the engine runs."""

import json

import pytest
import runs
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from burnish import _engine

COPIES = {"aten::copy_", "aten::_to_copy"}
LORA = {"r": 4, "lora_dropout": 0.2, "target_modules": ["q_proj", "v_proj", "down_proj", "c_attn", "c_fc"]}

backends = pytest.mark.parametrize("fused", [True, False], ids=["fused", "plain"])


class Watcher(TorchDispatchMode):
    """Records the operators that ran, those that used float64, and those that mixed devices."""

    def __init__(self):
        super().__init__()
        self.seen, self.float64, self.mixed = set(), set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator._schema.name
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        self.seen.add(name)
        if any(tensor.dtype == torch.float64 for tensor in tensors):
            self.float64.add(name)
        if any(tensor.is_meta for tensor in tensors) and any(t.is_cpu and t.dim() > 0 for t in tensors):
            self.mixed.add(name)
        return result


def test_the_watcher_sees_both_mistakes():
    with Watcher() as watcher:
        torch.ones(2).sum(dtype=torch.float64)
        torch.ones(2, device="meta").index_select(0, torch.tensor([1]))
    assert watcher.float64 == {"aten::sum"}
    assert watcher.mixed == {"aten::index_select"}


@backends
@pytest.mark.parametrize("kind", runs.KINDS)
def test_no_trainer_makes_float64(kind, fused, model_folder, tmp_path):
    options = {"use_fused_kernels": fused}
    if runs.rows(kind) is runs.PROMPTS:
        options |= {"top_k": 50, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1}
        options |= {"max_completion_length": 3}
        options |= {} if kind == "Distillation" else {"overlong_buffer_len": 2, "num_iterations": 2}
    options |= {"beta": 0.1, "entropy_coef": 0.01} if kind == "GRPO" else {}
    with Watcher() as building:
        run = runs.trainer(kind, model_folder(), tmp_path, options, eval_dataset=runs.rows(kind)[:2])
    with Watcher() as training:
        run.train()
    with Watcher() as evaluating:
        run.evaluate()
    assert building.float64 == training.float64 == evaluating.float64 == set()
    # Only the engine runs these. The second is in the plain definition of a norm, and not in its kernel.
    for watcher in (training, evaluating):
        assert "aten::index_select" in watcher.seen
        assert fused or "aten::rsqrt" in watcher.seen


@pytest.mark.parametrize("lora, bf16", [(None, False), (LORA, True)], ids=["float32", "lora in bfloat16"])
def test_a_step_neither_reads_the_device_nor_mixes_it_with_the_host(family, lora, bf16):
    """A tensor on `meta` has no values, so reading one raises."""
    options = {"device": "meta", "lora": lora, "bf16": bf16}
    # The last layer takes a path of its own. With LoRA one layer must do, as dropout is slow on `meta`.
    config = tiny.config(family, num_hidden_layers=1 if lora else 2)
    model = _engine.Model(config.to_json_string(use_diff=False), json.dumps(options), None)
    with Watcher() as watcher:
        model.smoke_test()
    assert {"aten::index_select", "aten::argmax"} <= watcher.seen
    assert watcher.mixed <= COPIES
    assert not watcher.float64
