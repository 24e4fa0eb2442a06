"""Draws the README's picture from docs/performance.md: `python -m tools.speed_picture > docs/speed.svg`."""

from collections import defaultdict
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/performance.md"
# A bar's label and workload, and how the peer's sides begin. The fastest of those is the one compared.
BARS = (
    ("GRPO", "grpo", "TRL"),
    ("DPO", "dpo", "TRL"),
    ("SFT", "sft", "TRL"),
    ("Sharded SFT", "ranks", "FSDP2"),
    ("Pipelined SFT", "pipeline", "PyTorch"),
    ("Sparse tables", "sparse", "FBGEMM"),
)
WIDTH, LEFT, TOP, ROW, LONGEST = 640, 120, 44, 30, 390


def read_times() -> dict[str, dict[str, str]]:
    """Each table row's third cell, by workload and side. A workload's first side is Burnish's default."""
    times: dict[str, dict[str, str]] = defaultdict(dict)
    workload = ""
    for line in PAGE.read_text(encoding="utf-8").splitlines():
        if len(cells := [cell.strip() for cell in line.split("|")[1:-1]]) > 2:
            workload = cells[0].strip("`") or workload
            times[workload][cells[1]] = cells[2]
    return times


def speedup(times: dict[str, str], peer: str) -> float:
    ours = float(next(iter(times.values())))
    return min(float(time) for side, time in times.items() if side.startswith(peer)) / ours


def picture() -> str:
    times = read_times()
    ratios = [speedup(times[workload], peer) for _, workload, peer in BARS]
    unit, bottom = LONGEST / max(ratios), TOP + ROW * len(BARS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 28}"'
        ' font-family="sans-serif" font-size="14" fill="#222">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        '<text x="16" y="26" font-weight="bold">Steps a second, against each peer at its best,'
        " on two CPU cores</text>",
    ]
    for row, ((label, _, peer), ratio) in enumerate(zip(BARS, ratios, strict=True)):
        y = TOP + ROW * row
        parts += [
            f'<text x="{LEFT - 10}" y="{y + 16}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{ratio * unit:.0f}" height="22" fill="#c8702a"/>',
            f'<text x="{LEFT + ratio * unit + 8:.0f}" y="{y + 16}">{ratio:.1f} &#215; {peer}</text>',
        ]
    parts += [
        f'<path d="M{LEFT + unit:.0f} {TOP - 4}V{bottom}" stroke="#222" stroke-dasharray="3"/>',
        f'<text x="{LEFT + unit:.0f}" y="{bottom + 16}" text-anchor="middle" font-size="12">the peer</text>',
        "</svg>",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    print(picture())
