"""The CSV, Markdown and HTML reports. Each escapes names, so that they are never interpreted as markup or formulas."""

import csv
import io
import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from jinja2 import Template

from acc3d.evaluate import store
from acc3d.evaluate.protocol import INPUT_FILE
from acc3d.evaluate.results import METRICS
from acc3d.evaluate.store import CSV_FILE, PAGE_FILE, RESULTS_FILE, TABLE_FILE, Record
from acc3d.tables import MISSING_VALUE, escape_csv, escape_markdown, format_interval

GEOMETRY_METRICS = ("chamfer", "iou", "fscore")
STAGES = ("load", "encode", "sample", "decode", "mesh")
MAX_LISTED_NAMES = 20


class Table(NamedTuple):
    title: str
    header: list[str]
    lines: list[list[str]]


def encode_reports(results: Record) -> dict[str, bytes]:
    """Return the content of each report, by file name.

    Reports with no manifest count as unmodified only if this reproduces them, so their text must not change.
    """
    texts = {CSV_FILE: _format_csv(results), TABLE_FILE: format_markdown(results), PAGE_FILE: _render_html(results)}
    contents = {name: text.encode(errors="replace") for name, text in texts.items()}
    return {RESULTS_FILE: store.encode_record(results)} | contents


def format_markdown(results: Record) -> str:
    def format_line(cells: list[str]) -> str:
        return "| " + " | ".join(map(escape_markdown, cells)) + " |"

    blocks = [escape_markdown(_format_caption(results))]
    for title, header, lines in _build_tables(results):
        delimiter_row = "|---|" + ("---|" if title == "Failures" else "---:|") * (len(header) - 1)
        blocks += [
            f"### {escape_markdown(title)}",
            "\n".join([format_line(header), delimiter_row, *map(format_line, lines)]),
        ]
    return "\n\n".join([*blocks, *map(escape_markdown, _list_notes(results))]) + "\n"


def _format_caption(results: Record) -> str:
    protocol, counts = results["protocol"], results["counts"]
    rig_name = protocol["cameras"]["rig"] if "cameras" in protocol else protocol["rig"]
    image_format = f", color only, on gray level {protocol['background']}" if "background" in protocol else ""
    return (
        f"Protocol {protocol['protocol']}, {protocol['track']} track, {rig_name} rig, {protocol['size']} px"
        f"{image_format}. "
        f"Objects scored: {counts['scored']} of {counts['listed']}. Directions of each: {counts['directions']}. "
        "Each ± is a 95% confidence interval over objects. A failed prediction is scored as a blank."
    )


def _list_notes(results: Record) -> list[str]:
    notes = [f"Not measured: {name}, since {reason}." for name, reason in results["not_measured"].items()]
    for row in results["rows"]:
        if names := row.get("training_objects"):
            listed_names = ", ".join(names[:MAX_LISTED_NAMES]) + ", ..." * (len(names) > MAX_LISTED_NAMES)
            notes.append(f"The scores of {row['name']} include objects that it was trained on: {listed_names}.")
    if file_names := results.get("earlier_results"):
        notes.append(f"Earlier measurements that these tables do not include are in {', '.join(file_names)}.")
    return notes


def _format_row_name(row: Record) -> str:
    if names := row.get("training_objects"):
        return f"{row['name']} (trained on {len(names)} of {len(row['objects'])} objects)"
    return str(row["name"])


def _build_tables(results: Record) -> list[Table]:
    rows, reference_name = results["rows"], results.get("reference", results["row"])
    image_metric_names = [metric for metric in METRICS if metric not in GEOMETRY_METRICS]
    differences = [row["difference"] | {"name": _format_row_name(row)} for row in rows if row["name"] != reference_name]
    reference_label = next((_format_row_name(row) for row in rows if row["name"] == reference_name), reference_name)
    duration_lines = [
        [row["name"], *(format_interval(row["seconds"].get(stage), None, 2) for stage in STAGES)]
        for row in rows
        if row["seconds"]
    ]
    failures = [failure for failure in results["failed"] if not failure["row"]]
    failures += [failure for row in rows for failure in row["failed"]]
    columns = ["name", "row", "direction", "stage", "reason"]
    failure_lines = [
        [MISSING_VALUE if failure[column] is None else str(failure[column]) for column in columns]
        for failure in failures
    ]
    tables = [
        _build_score_table("Pictures", rows, image_metric_names),
        _build_score_table("Geometry", rows, list(GEOMETRY_METRICS)),
        _build_score_table(f"Each row minus {reference_label}, paired by object", differences, list(METRICS)),
        Table("Median seconds", ["", *STAGES], duration_lines),
        Table("Failures", columns, failure_lines),
    ]
    return [table for table in tables if table.lines]


def _build_score_table(title: str, rows: list[Record], metrics: list[str]) -> Table:
    metrics = [metric for metric in metrics if any(row["mean"][metric] is not None for row in rows)]
    rows = [row for row in rows if any(row["mean"][metric] is not None for metric in metrics)]
    table = Table(title, ["", *(METRICS[metric][0] for metric in metrics)], [])
    for row in rows:
        cells = [format_interval(row["mean"][metric], row["ci95"][metric], METRICS[metric][1]) for metric in metrics]
        table.lines.append([_format_row_name(row), *cells])
    if any(row.get("failed") for row in rows):
        table.header.append("failed")
        for line, row in zip(table.lines, rows, strict=True):
            line.append(str(len({failure["name"] for failure in row["failed"]})))
    return table


def _format_csv(results: Record) -> str:
    lines = [
        {"row": None, "name": failure["name"], "failure": failure["reason"]}
        for failure in results["failed"]
        if not failure["row"]
    ]
    for row in results["rows"]:
        for scores in row["objects"]:
            reasons = [failure["reason"] for failure in row["failed"] if failure["name"] == scores["name"]]
            lines.append({"row": row["name"], "failure": "; ".join(reasons)} | scores)
    metrics = sorted({key for line in lines for key in line} - {"row", "name", "failure"})
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, ["row", "name", *metrics, "failure"])
    writer.writeheader()
    writer.writerows({key: escape_csv(value) for key, value in line.items()} for line in lines)
    return buffer.getvalue()


def _render_html(results: Record) -> str:
    def build_url(*parts: str) -> str:
        return "/".join(quote(os.fsencode(part), safe="") for part in parts)

    objects = []
    for index, name in enumerate(scores["name"] for scores in results["objects"]):
        contact_sheets = [("truth", "", build_url(store.TRUTH_DIRECTORY, name, store.SHEET_FILE))]
        for row in results["rows"]:
            if row["settings"]["kind"] != "baseline":
                scores = row["objects"][index]
                psnr = f"{scores['psnr']:.1f} dB" + ", trained on this object" * scores.get("trained_on", False)
                contact_sheets.append(
                    (row["name"], psnr, build_url(store.ROWS_DIRECTORY, row["folder"], name, store.SHEET_FILE))
                )
        objects.append((name, build_url(store.TRUTH_DIRECTORY, name, INPUT_FILE), contact_sheets))
    template = Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"), autoescape=True)
    return template.render(
        caption=_format_caption(results), tables=_build_tables(results), notes=_list_notes(results), objects=objects
    )
