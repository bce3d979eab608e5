"""Render the last build as one self-contained web page, from report.html."""

import json
import os
import re
import time
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path

import minijinja
from msgspec import Struct

from doit_mlbuild.engine.build_log import SUMMARY_PATH, BuildSummary, StepEvent
from doit_mlbuild.support import files, units
from doit_mlbuild.support.errors import BuildError

_GRAPH_WIDTH, _NODE_HEIGHT, _ROW_GAP, _MARGIN = 1000, 26, 22, 8
_CHARACTER_WIDTH = 7.3
_MAX_UNGROUPED_STEPS = 3
_MAX_LISTED_JOBS = 25
_OUTCOME_LABELS = {
    "ran": "ran",
    "cached": "was restored from the package cache",
    "failed": "failed",
    "up-to-date": "was up to date",
    "skipped": "was skipped",
}


class Node(Struct):
    label: str
    steps: list[str]
    outcome: str
    x: float = 0
    y: float = 0
    width: float = 0


def _compute_layout(steps: Mapping[str, StepEvent]) -> dict[str, object]:
    nodes = _create_nodes(steps)
    node_indexes = {step: index for index, node in enumerate(nodes) for step in node.steps}
    dependencies: list[set[int]] = []
    depths: list[int] = []
    ancestors: list[set[int]] = []
    for index, node in enumerate(nodes):  # transitive reduction; `steps` is in topological order
        direct = {
            node_indexes[name]
            for step in node.steps
            for name in steps[step].dependencies
            if node_indexes.get(name, index) < index
        }
        indirect = set().union(*(ancestors[dependency] for dependency in direct))
        dependencies.append(direct - indirect)
        ancestors.append(direct | indirect)
        depths.append(max((depths[dependency] + 1 for dependency in direct), default=0))
    for index in reversed(range(len(nodes))):  # shorten edges by moving nodes toward dependents
        dependent_depths = [
            depth for depth, indexes in zip(depths, dependencies, strict=True) if index in indexes
        ]
        depths[index] = min(dependent_depths) - 1 if dependent_depths else depths[index]
    y = float(_MARGIN)
    for _, layer in groupby(sorted(range(len(nodes)), key=depths.__getitem__), depths.__getitem__):
        y = _position_layer([nodes[index] for index in layer], y)
    return {
        "width": _GRAPH_WIDTH,
        "height": y - _ROW_GAP + _MARGIN,
        "nodes": nodes,
        "edges": [  # SVG paths
            _format_edge(nodes[index], node)
            for node, indexes in zip(nodes, dependencies, strict=True)
            for index in indexes
        ],
    }


def _create_nodes(steps: Mapping[str, StepEvent]) -> list[Node]:
    """Return a node per step, or per large group with the same kind, variant and outcome."""
    prefixes = {name: ":".join(name.split(":")[:2]) for name in steps}
    groups: dict[tuple[str, str], list[str]] = {}
    for name, event in steps.items():
        groups.setdefault((prefixes[name], event.outcome), []).append(name)
    nodes = []
    for name, event in steps.items():
        group = groups[prefixes[name], event.outcome]
        if len(group) <= _MAX_UNGROUPED_STEPS:
            nodes.append(Node(name, [name], event.outcome))
        elif name == group[0]:
            nodes.append(Node(f"{prefixes[name]}:* ({len(group)})", group, event.outcome))
    return nodes


def _position_layer(layer: list[Node], y: float) -> float:
    """Center the nodes of `layer` at `y`, wrapping into rows. Return the next layer's `y`."""
    rows: list[list[Node]] = [[]]
    for node in layer:
        node.width = len(node.label) * _CHARACTER_WIDTH + 2 * _MARGIN
        if rows[-1] and sum(other.width + _MARGIN for other in [*rows[-1], node]) > _GRAPH_WIDTH:
            rows.append([])
        rows[-1].append(node)
    for row in rows:
        x = (_GRAPH_WIDTH - sum(node.width + _MARGIN for node in row) + _MARGIN) / 2
        for node in row:
            node.x, node.y, x = x, y, x + node.width + _MARGIN
        y += _NODE_HEIGHT + _ROW_GAP
    return y


def _format_edge(dependency: Node, dependent: Node) -> str:
    x1, y1 = dependency.x + dependency.width / 2, dependency.y + _NODE_HEIGHT
    x2, y2 = dependent.x + dependent.width / 2, dependent.y
    return f"M{x1:.0f} {y1:.0f} C{x1:.0f} {y2:.0f} {x2:.0f} {y2 - _ROW_GAP:.0f} {x2:.0f} {y2:.0f}"


def write_report(project_root: Path) -> None:
    summary = files.load_record(project_root / SUMMARY_PATH, BuildSummary)
    if summary is None:
        raise BuildError(f"nothing has been built in {project_root} yet")
    # The template engine requires UTF-8, so replace the surrogate escapes in file names.
    context = re.sub(r"\\udc[89a-f].", "?", files.encode_json(_create_context(summary)).decode())
    template = Path(__file__).with_suffix(".html")  # its suffix turns on HTML escaping
    html = minijinja.render_str(template.read_text(), template.name, **json.loads(context))
    files.write_bytes(project_root / "work" / "report.html", html.encode())
    print("Wrote work/report.html")


def _create_context(summary: BuildSummary) -> dict[str, object]:
    executed_steps = sorted(
        (event.started, name, event) for name, event in summary.steps.items() if event.seconds
    )
    jobs = [
        (seconds, _format_job_name(output, variant), peak_bytes)
        for variant, statistics in summary.statistics.items()
        for output, (seconds, peak_bytes) in statistics.jobs.items()
    ]
    slowest_jobs = sorted(jobs, reverse=True)[:_MAX_LISTED_JOBS]
    return {
        "command": " ".join(["doit", *summary.command]),
        "date": time.strftime("%Y-%m-%d %H:%M", time.localtime(summary.start_time)),
        "status_line": list(summary.format_lines())[-1],
        "artifacts": [
            (path, units.format_size(size)) for path, size in sorted(summary.artifacts.items())
        ],
        "outcome_labels": _OUTCOME_LABELS,
        "graph": _compute_layout(summary.steps),
        "timeline": [
            {
                "name": name,
                "event": event,
                "left_percent": 100 * event.started / summary.seconds,
                "width_percent": 100 * event.seconds / summary.seconds,
                "duration": units.format_duration(event.seconds),
            }
            for _, name, event in executed_steps
        ],
        "slowest_jobs": [
            (
                name,
                units.format_duration(seconds),
                100 * seconds / slowest_jobs[0][0],
                peak_bytes and units.format_size(peak_bytes),
            )
            for seconds, name, peak_bytes in slowest_jobs
        ],
        "job_count": len(jobs),
    }


def _format_job_name(output: str, variant: str) -> str:
    """Return a label for `output`: its source path if it is a CMake object file, else itself."""
    suffix = output.rpartition(f"/work/{variant}/src/")[2].rpartition(".dir/")[2]
    path = suffix.removesuffix(".o") if suffix != output else os.path.normpath(output)
    return f"{variant}: {path}"
