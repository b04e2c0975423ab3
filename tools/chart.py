"""Draws the benchmark's chart: `python tools/chart.py docs/benchmark.json > docs/benchmark.svg`."""

import json
import math
import sys
from pathlib import Path
from xml.sax.saxutils import escape

SERIES = {"stock": ("stock PyTorch", "#9db7d5"), "best_peer": ("the best peer", "#1f4e8c")}
TICKS = [0.25, 0.5, 1, 2, 4, 8, 16, 32, 64]
LEFT, TOP, ROW_HEIGHT, OCTAVE = 170, 64, 26, 68


def x_of(ratio):
    return LEFT + OCTAVE * math.log2(max(ratio, TICKS[0]) / TICKS[0])


def text(x, y, words, anchor="start", size=12):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" font-size="{size}">{escape(words)}</text>'


def chart(figures):
    rows = [row for row in figures["rows"] if row["dtype"] == "bfloat16"]
    width, bottom = x_of(TICKS[-1]) + 40, TOP + ROW_HEIGHT * len(rows)
    box = f"0 0 {width:.0f} {bottom + 30}"
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{box}" font-family="sans-serif">'
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield text(12, 22, f"Times faster, in bfloat16, on {figures['hardware']}", size=15)
    for place, (label, colour) in enumerate(SERIES.values()):
        yield f'<rect x="{LEFT + 170 * place}" y="38" width="11" height="11" fill="{colour}"/>'
        yield text(LEFT + 170 * place + 16, 48, f"than {label}")
    for tick in TICKS:
        yield f'<path d="M{x_of(tick):.0f} {TOP - 4}V{bottom}" stroke="{"#333" if tick == 1 else "#ddd"}"/>'
        yield text(x_of(tick), bottom + 18, str(tick), "middle")
    for line, row in enumerate(rows):
        top = TOP + ROW_HEIGHT * line
        yield text(LEFT - 8, top + 15, row["row"], "end")
        for place, (field, (_, colour)) in enumerate(SERIES.items()):
            ratio, y = row[field] / row["ours"], top + 11 * place
            start, end = sorted([x_of(1), x_of(ratio)])
            yield f'<rect x="{start:.1f}" y="{y}" width="{end - start:.1f}" height="10" fill="{colour}"/>'
            yield text(end + 4, y + 9, f"{ratio:.2f}", size=10)
    yield "</svg>"


if __name__ == "__main__":
    print("\n".join(chart(json.loads(Path(sys.argv[1]).read_text()))))
