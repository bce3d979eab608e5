"""Write the results into docs/benchmarks.md, as a table and a chart."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path

from run import RESULTS_DIRECTORY, Timings

_DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
_TITLES = {
    "onnxruntime": "ONNX Runtime, the CUDA package",
    "onnxruntime-all": "ONNX Runtime, all three",
    "lightgbm": "LightGBM",
    "generated": "30,000 files, one package",
    "generated-all": "30,000 files, both",
    "generated-x10": "300,000 files",
}
_CHARTED_WORKLOADS = ("onnxruntime", "lightgbm", "generated")
_PACKAGING_TOOLS = ("makepkg", "rpmbuild", "rattler-build")
_UNTESTED = "doit test=false"
_COLORS = {"doit": "#8fb4e8", _UNTESTED: "#1f62c4", "ninja": "#8a939d"} | dict(
    zip(_PACKAGING_TOOLS, ("#d9730d", "#9b4dca", "#1a8f6b"), strict=True)
)
_SCENARIOS = ("none", "patch", "local edit", "packaging", "deleted")
_LEFT_MARGIN, _DECADE_WIDTH, _ROW_HEIGHT = 110, 150, 22
_MIN_SECONDS, _DECADE_COUNT = 0.02, 4


def render_table(results: dict[str, Timings]) -> Iterator[str]:
    names = list(_COLORS)
    yield f"| Subject | Change | {' | '.join(names)} | Ratio |"
    yield "|---|---|" + "--:|" * (len(names) + 1)
    for workload, timings in results.items():
        for index, scenario in enumerate(name for name in _SCENARIOS if name in timings):
            row = timings[scenario]
            cells = [_format_seconds(row[name]) if name in row else "" for name in names]
            best_time = min(row[name] for name in _PACKAGING_TOOLS if name in row)
            ratio = best_time / row.get(_UNTESTED, row["doit"])
            title = "" if index else _TITLES[workload]
            yield f"| {title} | {scenario} | {' | '.join(cells)} | {ratio:.1f} |"


def _format_seconds(value: float) -> str:
    return f"{value:.2f}" if value < 2 else f"{value:.1f}"


def _compute_x(seconds: float) -> float:
    return _LEFT_MARGIN + _DECADE_WIDTH * math.log10(max(seconds, _MIN_SECONDS) / _MIN_SECONDS)


def render_chart(results: dict[str, Timings]) -> Iterator[str]:
    height = 70 + _ROW_HEIGHT * sum(
        len(_SCENARIOS) + 1.5 for name in _CHARTED_WORKLOADS if name in results
    )
    width = _LEFT_MARGIN + _DECADE_WIDTH * _DECADE_COUNT + 30
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>'
    )
    for index, (name, color) in enumerate(_COLORS.items()):
        x = 20 + 120 * index
        yield f'<circle cx="{x}" cy="16" r="6" fill="{color}"/>'
        yield f'<text x="{x + 10}" y="21">{name}</text>'
    for tick in (0.1, 1, 10, 100):
        yield f'<path d="M{_compute_x(tick):.0f} 36V{height - 26}" stroke="#dde"/>'
        yield (
            f'<text x="{_compute_x(tick):.0f}" y="{height - 10}" '
            f'text-anchor="middle">{tick} s</text>'
        )
    y = 30.0
    for workload in (name for name in _CHARTED_WORKLOADS if name in results):
        y += 1.5 * _ROW_HEIGHT
        yield f'<text x="8" y="{y}" font-weight="bold">{_TITLES[workload]}</text>'
        for scenario in _SCENARIOS:
            y += _ROW_HEIGHT
            yield f'<text x="8" y="{y}">{scenario}</text>'
            yield f'<path d="M{_LEFT_MARGIN} {y - 4}H{width - 20}" stroke="#eef"/>'
            for name, seconds in reversed(results[workload].get(scenario, {}).items()):
                center = f'cx="{_compute_x(seconds):.0f}" cy="{y - 4}"'
                yield f'<circle {center} r="6" fill="{_COLORS[name]}" stroke="white"/>'
    yield "</svg>\n"


def main() -> None:
    paths = {name: RESULTS_DIRECTORY / f"{name}.json" for name in _TITLES}
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    (_DOCS_DIRECTORY / "benchmarks.svg").write_text("\n".join(render_chart(results)))
    page_path = _DOCS_DIRECTORY / "benchmarks.md"
    rows = "".join(f"{row}\n" for row in render_table(results))
    page_path.write_text(
        re.sub(r"(?m)^\| Subject \| Change \| doit .*\n(\|.*\n)*", rows, page_path.read_text())
    )


if __name__ == "__main__":
    main()
