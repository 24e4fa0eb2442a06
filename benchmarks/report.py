"""Turns a workload's outcomes into JSON records, and records into a Markdown table."""

from dataclasses import asdict
from typing import Any

from benchmarks.job import GIB, Measurement
from benchmarks.processes import Outcome

# Heading, key and format. Both ratios are relative to the workload's first row.
_COLUMNS = (
    ("Workload", "workload", "{}"),
    ("Side", "side", "{}"),
    ("s a step", "seconds", "{:.4g}"),
    ("Time ratio", "time_ratio", "{:.2f}"),
    ("Peak GiB", "peak_gib", "{:.3f}"),
    ("Memory ratio", "memory_ratio", "{:.2f}"),
    ("Tokens", "tokens", "{:,}"),
    ("Generated", "generated_tokens", "{:,}"),
    ("Tokens/s", "tokens_per_second", "{:,.0f}"),
    ("GEMM share", "gemm_share", "{:.0%}"),
    ("Notes", "note", "{}"),
)


def records(workload: str, outcomes: list[Outcome], gemm_rate: float) -> list[dict[str, Any]]:
    rows, first = [], outcomes[0].measurement
    for outcome in outcomes:
        job, measured = outcome.job, outcome.measurement
        row: dict[str, Any] = {"workload": workload, "side": job.side, "size": asdict(job.size)}
        row |= {"options": job.options, "failed": outcome.failed, "note": outcome.reason}
        if measured:
            row |= (
                asdict(measured) | _rates(measured, gemm_rate) | (_ratios(measured, first) if first else {})
            )
            row["note"] = "; ".join(filter(None, _notes(outcome, measured, first)))
        rows.append(row)
    return rows


def table(rows: list[dict[str, Any]]) -> str:
    lines = [[heading for heading, _, _ in _COLUMNS]]
    lines += [
        ["" if row.get(key) is None else form.format(row[key]) for _, key, form in _COLUMNS] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _rates(measured: Measurement, gemm_rate: float) -> dict[str, float]:
    return {
        "seconds": measured.seconds,
        "peak_gib": measured.peak_bytes / GIB,
        "tokens_per_second": measured.tokens / measured.seconds,
        "gemm_share": measured.flops / measured.seconds / gemm_rate,
    }


def _ratios(measured: Measurement, first: Measurement) -> dict[str, float | None]:
    memory = measured.peak_bytes / first.peak_bytes if first.peak_bytes else None
    return {"time_ratio": measured.cost / first.cost, "memory_ratio": memory}


def _notes(outcome: Outcome, measured: Measurement, first: Measurement | None) -> list[str]:
    job, notes = outcome.job, [measured.note]
    if measured.is_uneven:
        return [*notes, "the time ratio is for each generated token"]
    if isinstance(budget := job.options.get("memory_budget"), int):
        # A budget is for the engine's tensors, so the interpreter and its libraries are outside it.
        used = measured.peak_bytes - measured.start_bytes
        notes.append(
            f"{used / GIB:.2f} GiB above the start, {used / budget:.0%} of a budget of {budget / GIB:g}"
        )
    elif first and measured.tokens != first.tokens and not job.is_peer:
        growth = (measured.peak_bytes - first.peak_bytes) / (measured.tokens - first.tokens)
        notes.append(f"{growth / 1024:.1f} KiB for each token more than the first row")
    if first and job.is_peer and measured.tokens != first.tokens:
        notes.append("UNEQUAL WORK: the sides' tokens differ")
    return notes
