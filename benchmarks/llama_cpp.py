"""Generation alone in llama.cpp, in float32 on a CPU. Its benchmark feeds random tokens and samples none."""

import itertools
import json
import subprocess
import tempfile
import time
from pathlib import Path

import gguf
import torch
import transformers

from benchmarks import meters, models
from benchmarks.job import Job, Measurement


def generate(job: Job) -> Measurement:
    """Returns the fastest of llama.cpp's attention and KV cache settings."""
    path = job.scratch / "model.gguf"
    write_gguf(models.locate(job)[0], path)
    ways = itertools.product(("on", "off"), ("--kv-unified", "--no-kv-unified"))
    runs = [_measure(job, path, ["--flash-attn", flash, cache]) for flash, cache in ways]
    return min(runs, key=lambda run: run.seconds)


def write_gguf(name: str, path: Path) -> None:
    """The model is only for timing: it has no tokenizer, and keeps transformers' rotary layout."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        writer.add_tensor(names[key.removesuffix(".weight")] + ".weight", parameter.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _measure(job: Job, path: Path, way: list[str]) -> Measurement:
    size, (prompt,) = job.size, job.size.lengths
    values = {
        "--model": path,
        "--threads": torch.get_num_threads(),
        "--threads-batch": torch.get_num_threads(),
        "--gpu-layers": 0,
        "--cache-type-k": "f32",
        "--cache-type-v": "f32",
        "--ctx-size": size.samples * (prompt + size.new_tokens) + 16,  # Its own warm-up has 16 tokens.
        "-npp": prompt,
        "-ntg": size.new_tokens - 1,  # Prefill gives the first token.
        # It can exit without printing its last result, so the last run is an extra one of one sequence.
        "-npl": f"{size.samples}," * job.all_steps + "1",
        "--output-format": "jsonl",
    }
    output, peak = _run(["llama-batched-bench", "-pps", *way, *map(str, itertools.chain(*values.items()))])
    seconds = [json.loads(line)["t"] for line in output.splitlines() if line.startswith("{")]
    if len(seconds) < job.all_steps:
        raise RuntimeError(f"llama-batched-bench gave {len(seconds)} of {job.all_steps} results:\n{output}")
    tokens, flops = size.samples * size.new_tokens, models.needed_flops(job, passes=1)
    timed = seconds[job.warm_up_steps : job.all_steps]
    return Measurement(timed, peak, tokens, flops, tokens, note=" ".join(way))


def _run(command: list[str]) -> tuple[str, int]:
    """Its output and peak resident size. The peak is polled, since `wait4` would count this process's too."""
    with tempfile.TemporaryFile("w+") as output:
        process, peak = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT), 0
        while process.poll() is None:
            peak = max(peak, meters.peak_resident_bytes(process.pid))
            time.sleep(0.1)
        output.seek(0)
        return output.read(), peak
