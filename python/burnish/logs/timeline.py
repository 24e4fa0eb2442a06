"""Draws a simulated pipeline step, as the engine describes it, in the terminal or as SVG."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from rich.console import Console
from rich.table import Table
from rich.text import Text

Step: TypeAlias = Mapping[str, Any]

# Each kind of action has a letter, and colours for a rank's even and odd stages.
_KINDS = {
    "forward": ("F", "#2f6fd0", "#7fb0f5"),
    "backward": ("B", "#2c8a4b", "#86d19f"),
    "input_gradient": ("I", "#12868c", "#79d0d4"),
    "weight_gradient": ("W", "#b86a12", "#f0b56b"),
}
_WIDEST_CELL = 4
_SVG_LABEL, _SVG_ROW, _SVG_WIDTH = 56, 26, 1100


def print_timeline(step: Step) -> None:
    console = Console(highlight=False, markup=False)
    label = len(f"rank {len(step['actions']) - 1} ")
    shortest = min(each["end"] - each["start"] for actions in step["actions"] for each in actions)
    room = (console.width if console.is_terminal else 160) - label
    scale = min(_WIDEST_CELL / shortest, room / step["step_time"])
    scale = (int(scale * shortest) or scale * shortest) / shortest
    console.print(_title(step), soft_wrap=True)
    for rank, actions in enumerate(step["actions"]):
        line = Text(f"rank {rank}".ljust(label))
        for action in actions:
            start, end = (label + round(action[edge] * scale) for edge in ("start", "end"))
            letter, fill, text_color = _action_style(step, action)
            name = f"{letter}{action['micro_batch']}"
            line.append("." * (start - len(line)), "dim")
            line.append(
                (name if len(name) <= end - start else letter)[: end - start].ljust(end - start),
                f"{text_color} on {fill}",
            )
        line.append("." * (label + round(step["step_time"] * scale) - len(line)), "dim")
        console.print(line, soft_wrap=True)
    console.print(f"{_legend(step)}\n", soft_wrap=True)


def print_comparison(steps: Sequence[Step], chosen: str) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("schedule")
    for heading in ("stages a rank", "micro-batches", "step time", "idle", "peak activations"):
        table.add_column(heading, justify="right")
    for step in steps:
        counts = (f"{step[name]:g}" for name in ("virtual_pp_degree", "micro_batches", "step_time"))
        figures = (*counts, f"{step['idle_share']:.1%}", f"{step['peak_activations']:g}")
        table.add_row(step["schedule"], *figures, style="bold" if step["schedule"] == chosen else None)
    Console(highlight=False).print(table)


def as_svg(step: Step) -> str:
    scale, height = (_SVG_WIDTH - _SVG_LABEL - 8) / step["step_time"], _SVG_ROW * (len(step["actions"]) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_SVG_WIDTH} {height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="4" y="17">{_title(step)}</text>',
        f'<text x="4" y="{height - 8}">{_legend(step)}</text>',
    ]
    for rank, actions in enumerate(step["actions"]):
        top = _SVG_ROW * (rank + 1)
        parts.append(f'<text x="4" y="{top + 17}">rank {rank}</text>')
        for action in actions:
            left, width = _SVG_LABEL + action["start"] * scale, (action["end"] - action["start"]) * scale
            letter, fill, text_color = _action_style(step, action)
            name = f"{letter}{action['micro_batch']}"
            parts.append(
                f'<rect x="{left:.2f}" y="{top}" width="{width:.2f}" height="{_SVG_ROW - 2}" fill="{fill}" '
                f'stroke="white" stroke-width="{min(width / 8, 1):.2f}"><title>{action["kind"]} of '
                f"micro-batch {action['micro_batch']}, stage {action['stage']}</title></rect>"
            )
            if width >= 7 * len(name):
                place = f'x="{left + width / 2:.2f}" y="{top + 16}" text-anchor="middle"'
                parts.append(f'<text {place} fill="{text_color}" pointer-events="none">{name}</text>')
    return "\n".join([*parts, "</svg>\n"])


def _action_style(step: Step, action: Mapping[str, Any]) -> tuple[str, str, str]:
    """Returns the action's letter, fill colour and text colour."""
    letter, dark, light = _KINDS[action["kind"]]
    is_odd = action["stage"] // step["pipeline_parallel_degree"] % 2
    return (letter.lower(), light, "black") if is_odd else (letter, dark, "white")


def _title(step: Step) -> str:
    return (
        f"{step['schedule']} on {step['pipeline_parallel_degree']} ranks, {step['micro_batches']} "
        f"micro-batches: step time {step['step_time']:g}, idle {step['idle_share']:.1%}"
    )


def _legend(step: Step) -> str:
    used = {action["kind"] for actions in step["actions"] for action in actions}
    names = [f"{look[0]} {kind.replace('_', ' ')}" for kind, look in _KINDS.items() if kind in used]
    cases = "; upper and lower case tell a rank's stages apart" if step["virtual_pp_degree"] > 1 else ""
    return f"{', '.join(names)}; the number is the micro-batch{cases}"
