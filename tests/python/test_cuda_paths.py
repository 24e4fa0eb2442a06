"""Which code a GPU runs: the build's architectures, the plain operators, and deterministic algorithms."""

import contextlib
import io
import os
import struct

import pytest
import runs
import torch
from tests.cuda_runtime import Gpu, take_counts
from tests.cuda_runtime.server import Failed

from burnish import installed
from burnish.cli import main
from burnish.ranks.collectives import init_distributed

# The engine treats a GPU that is too old for its kernels like a build that has no kernels.
WITHOUT_KERNELS = Gpu(capability=70, has_values=False)
PTX, MACHINE_CODE = 1, 2


def images(library):
    """The kind and the architecture of each image in a library's first fat binary."""
    data = library.read_bytes()
    start = data.index(struct.pack("<IHH", 0xBA55ED50, 1, 16))
    at, end = start + 16, start + 16 + struct.unpack_from("<Q", data, start + 8)[0]
    while at < end:
        kind, header_bytes, image_bytes, architecture = struct.unpack_from("<H2xIQ12xI", data, at)
        yield kind, architecture
        at += header_bytes + image_bytes


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("name", ["libburnish.so", "libburnish_sparse.so"])
def test_the_kernels_are_machine_code_from_turing_to_blackwell(name):
    (library,) = installed.installed(name)
    assert set(images(library)) == {(PTX, 90), *((MACHINE_CODE, one) for one in (75, 80, 90, 100, 120))}


def train(kind, model, folder, options, arguments=None):
    runs.trained(kind, model, folder, {"use_cpu": False} | options, **arguments or {})
    return take_counts()


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        status = main(list(words))
    return status, output.getvalue()


def test_a_gpu_without_kernels_is_refused_unless_the_plain_operators_are_asked_for(
    cuda, model_folder, classifier_folder, tmp_path
):
    run, reward = (train, "GRPO", model_folder(), tmp_path), {"reward_funcs": classifier_folder()}
    with pytest.raises(Failed, match=r"no CUDA kernels for this GPU.*nvcc.*use_fused_kernels"):
        cuda.run(*run, {}, gpu=WITHOUT_KERNELS)
    assert cuda.run(*run, {"use_fused_kernels": False}, reward, gpu=WITHOUT_KERNELS).kernels


def test_the_other_commands_can_ask_for_the_plain_operators_too(cuda, model_folder, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text('{"prompt": "The sky"}\n')
    scoring = [
        "--dataset_name",
        str(rows),
        "--reward_funcs",
        "runs.even",
        "--output_file",
        str(tmp_path / "out.json"),
    ]
    for words in (["generate", "--prompt", "The sky"], ["eval", *scoring]):
        words += ["--model", model_folder(), "--max_completion_length", "2"]
        status, output = cuda.run(command, *words, gpu=WITHOUT_KERNELS)
        assert status != 0
        assert "no CUDA kernels" in output
        status, output = cuda.run(command, *words, "--use_fused_kernels", "false", gpu=WITHOUT_KERNELS)
        assert status == 0, output


def train_and_read_flags(kind, model, folder, options):
    counts = train(kind, model, folder, {"bf16": True} | options)
    return (
        counts,
        torch.are_deterministic_algorithms_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
    )


@pytest.mark.parametrize("deterministic", [False, True])
def test_full_determinism_reaches_flash_attention_and_ends_with_the_run(
    deterministic, cuda, model_folder, tmp_path
):
    options = {"full_determinism": deterministic, "repetition_penalty": 1.1}
    counts, *flags = cuda.run(
        train_and_read_flags, "GRPO", model_folder(), tmp_path, options, gpu=Gpu(has_values=False)
    )
    # This kernel clears the queries' gradient for atomic additions, unless each block has its own buffer.
    clears = {"_kernel<true" in name for name in counts.kernels if "flash_bwd_dot_do_o_kernel" in name}
    assert clears == {not deterministic}
    assert flags == [False, True]
    assert counts.graph_launches > 0


def gpus_under_mpirun_with_reversed_local_ranks():
    rank = int(os.environ.pop("RANK"))
    del os.environ["LOCAL_RANK"]
    for name, value in {"RANK": rank, "SIZE": 2, "LOCAL_RANK": 1 - rank, "LOCAL_SIZE": 2}.items():
        os.environ[f"OMPI_COMM_WORLD_{name}"] = str(value)
    init_distributed(use_cpu=False, timeout=600)
    bound = torch.distributed.group.WORLD.bound_device_id  # None where NCCL waits for the first tensor.
    return {torch.cuda.current_device(), *([bound.index] if bound else [])}


def test_nccl_uses_the_gpu_of_the_local_rank_under_any_launcher(cuda):
    gpus = cuda.run_on_ranks(2, gpus_under_mpirun_with_reversed_local_ranks, gpu=Gpu(has_values=False))
    assert gpus == [{1}, {0}]
