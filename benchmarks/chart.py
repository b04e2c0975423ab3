"""Draws the benchmark's chart, for `publish.py`."""

import math
from xml.sax.saxutils import escape

# Each is a label, a colour, and the fields that hold a peer's time and ours.
STOCK = "stock PyTorch", "#9db7d5", "stock", "ours"
FRESH = "the best peer", "#1f4e8c", "best_peer", "ours"
REUSED = "the best peer, memory reused", "#2e9c6a", "best_reusing", "ours_with_out"
FLOAT64 = "the fastest float64 product", "#d98e2b", "float64", "ours"
PANELS = {"rows": [STOCK, FRESH, REUSED], "products": [STOCK, FRESH, FLOAT64]}
TICKS = [0.125, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128]
LEFT, BAR, ROW_HEIGHT, OCTAVE, LEGEND = 200, 9, 35, 58, 40


def x_of(ratio):
    return LEFT + OCTAVE * math.log2(min(max(ratio, TICKS[0]), TICKS[-1]) / TICKS[0])


def text(x, y, words, anchor="start", size=12):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" font-size="{size}">{escape(words)}</text>'


def panel(rows, series, top):
    series = [each for each in series if each[2] in rows[0]]
    for place, (label, colour, _, _) in enumerate(series):
        yield f'<rect x="{LEFT + 170 * place}" y="{top - 24}" width="11" height="11" fill="{colour}"/>'
        yield text(LEFT + 170 * place + 16, top - 14, f"than {label}")
    bottom = top + ROW_HEIGHT * len(rows)
    for tick in TICKS:
        yield f'<path d="M{x_of(tick):.0f} {top - 4}V{bottom}" stroke="{"#333" if tick == 1 else "#ddd"}"/>'
        yield text(x_of(tick), bottom + 16, str(tick), "middle")
    for line, row in enumerate(rows):
        yield text(LEFT - 8, top + ROW_HEIGHT * line + 18, row["row"], "end")
        for place, (_, colour, theirs, ours) in enumerate(series):
            ratio, y = row[theirs] / row[ours], top + ROW_HEIGHT * line + (BAR + 1) * place
            start, end = sorted([x_of(1), x_of(ratio)])
            yield f'<rect x="{start:.1f}" y="{y}" width="{end - start:.1f}" height="{BAR}" fill="{colour}"/>'
            yield text(end + 4, y + BAR - 1, f"{ratio:.2f}", size=10)


def chart(figures):
    parts, top = [text(12, 22, f"Times faster, in bfloat16, on {figures['hardware']}", size=15)], 30
    for section, series in PANELS.items():
        if rows := [row for row in figures.get(section, ()) if row["dtype"] == "bfloat16"]:
            parts += panel(rows, series, top + LEGEND)
            top += LEGEND + ROW_HEIGHT * len(rows) + 30
    box = f"0 0 {x_of(TICKS[-1]) + 50:.0f} {top}"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{box}" font-family="sans-serif">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )
