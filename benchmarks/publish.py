"""Puts a run of `record.py` into the README, the docs and `rows.md`."""

import argparse
import json
import re
import statistics
from pathlib import Path

from chart import chart
from record import further_sheets

from roundonce._cli.bench import report
from roundonce._cli.bench.sizes import DTYPES

# Each is a section of the figures, a label, and the fields that hold a peer's time and ours.
HEADLINES = [
    ("products", "Products: stock PyTorch", "stock", "ours"),
    ("products", "Products: PyTorch converting to float32 and back", "careful", "ours"),
    ("products", "Products: the fastest float64 product", "float64", "ours"),
    ("products", "Products: the best peer, row by row", "best_peer", "ours"),
    ("functions", "Functions, moments, scans and bags: stock PyTorch", "stock", "ours"),
    ("layers", "Layers: stock PyTorch", "stock", "ours"),
    ("layers", "Layers: stock PyTorch in float32", "stock_float32", "ours"),
    ("rows", "Other operators: stock PyTorch", "stock", "ours"),
    ("rows", "Other operators: PyTorch converting to float32 and back", "careful", "ours"),
    ("rows", "Other operators: the best peer, row by row", "best_peer", "ours"),
    ("rows", "Other operators: the best peer, with memory reused", "best_reusing", "ours_with_out"),
    ("in_cache", "Other operators: the best peer, on arrays that fit the cache", "best_peer", "ours"),
]
IN_THE_README = [each for each in HEADLINES if each[2] == "stock" or each[:3:2] == ("rows", "best_peer")]
AGAINST_THE_BEST = [("best_peer", "ours"), ("best_reusing", "ours_with_out")]
LOSS = 0.9  # a smaller gap is within the noise
SUSPICIOUS_LEAD = 2
START_UP = (
    "The import takes {importing:.3f} s. A first call takes {warm_call:.2f} s with a warm cache, "
    "and {cold_call:.1f} s with a cold one."
)


def markdown(headings, lines):
    is_number = [
        all(re.fullmatch(r"[\d.e%*/ -]*", cell) for cell in each) for each in zip(*lines, strict=True)
    ]
    headings = [each.replace("\n", " ") for each in headings]
    rule = "|".join("---:" if each else "---" for each in is_number)
    return "\n".join(
        [f"| {' | '.join(headings)} |", f"|{rule}|", *(f"| {' | '.join(line)} |" for line in lines)]
    )


def ratio(row, theirs, ours):
    return row[theirs] / row[ours] if row.get(theirs) else None


def headlines(figures, chosen):
    def mean(section, dtype, *fields):
        ratios = [ratio(row, *fields) for row in figures.get(section, ()) if row["dtype"] == dtype]
        return f"{statistics.geometric_mean(filter(None, ratios)):.2f}" if any(ratios) else ""

    lines = [
        [label, *(mean(section, dtype, *fields) for dtype in DTYPES)] for section, label, *fields in chosen
    ]
    return markdown(["times faster than", *DTYPES], [line for line in lines if any(line[1:])])


def against_the_best(figures, is_listed):
    """Tabulate the large rows for which either ratio to the best peer is listed."""
    lines = {}
    for section in ("rows", "float8_casts", "other_data", "products"):
        for row in figures.get(section, ()):
            ratios = list(filter(None, (ratio(row, *fields) for fields in AGAINST_THE_BEST)))
            if any(map(is_listed, ratios)):
                lines.setdefault(row["row"], {})[row["dtype"]] = " / ".join(f"{each:.2f}" for each in ratios)
    cells = [[name, *(found.get(dtype, "") for dtype in DTYPES)] for name, found in lines.items()]
    return markdown(["row", *DTYPES], cells) if cells else "None."


def every_row(figures):
    yield "# Every row of the benchmark"
    yield "`publish.py` writes this page, and [the method](../docs/benchmark.md#method) explains it."
    yield report.setting(figures)
    for sheet in (report.sheets(figures) | further_sheets(figures)).values():
        means = [[f"**{cell}**" if cell else "" for cell in sheet.means]] if sheet.means else []
        yield f"## {sheet.title}"
        yield markdown(sheet.headings, sheet.lines + means)


def fill(path, blocks):
    """Put each block between its markers in a page."""
    page = path.read_text("utf-8")
    for name, block in blocks.items():
        before, marker, rest = page.partition(f"<!-- figures: {name} -->\n")
        if "<!-- end -->" not in rest:
            raise SystemExit(f"{path} has no markers for {name}")
        page = f"{before}{marker}\n{block}\n\n{rest[rest.index('<!-- end -->') :]}"
    path.write_text(page, "utf-8")


def keep(recorded, path):
    path.write_text(json.dumps(recorded, indent=1) + "\n", "utf-8")


def publish(runs, root):
    [figures] = runs
    blocks = {
        "setting": report.setting(figures),
        "headlines": headlines(figures, HEADLINES),
        "losses": against_the_best(figures, lambda ratio: ratio < LOSS),
        "start_up": START_UP.format_map(figures["start_up"]) if "start_up" in figures else "Not measured.",
    }
    fill(root / "docs/benchmark.md", blocks)
    fill(root / "README.md", {"operators": f"{blocks['setting']}\n\n{headlines(figures, IN_THE_README)}"})
    (root / "docs/benchmark.svg").write_text(chart(figures), "utf-8")
    (root / "benchmarks/rows.md").write_text("\n\n".join(every_row(figures)) + "\n", "utf-8")
    keep(figures, root / "benchmarks/operators.json")
    print(f"Rows over {SUSPICIOUS_LEAD} times ahead of the best peer, for which to seek a better spelling:\n")
    print(against_the_best(figures, lambda ratio: ratio > SUSPICIOUS_LEAD))


def main(publish, description, count):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("run", type=Path, nargs=count, help="a file that holds what a run printed")
    try:
        runs = [json.loads(path.read_text("utf-8")) for path in parser.parse_args().run]
    except (OSError, ValueError) as error:
        parser.error(f"cannot read a run: {error}")
    publish(runs, Path(__file__).parents[1])


if __name__ == "__main__":
    main(publish, __doc__, 1)
