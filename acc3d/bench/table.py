"""Text formatting of the `acc3d bench` report."""

from typing import Any


def format_report_table(report: dict[str, Any]) -> str:
    timing = "the baseline's repeated passes scaled up" if report["scaled"] else "every stage run whole"
    optimized_label = f"ours, {report['dtype']}" + ", compiled" * report["compiled"]
    lines = [
        f"{report['backbone']}: {report['view_count']} views at {report['size']} px in {report['steps']} steps, "
        f"on {report['hardware']}; {timing}",
        "",
        f"{'':8}{'baseline, ' + report['baseline_dtype']:>27}{optimized_label:>27}",
        f"{'stage':8}" + f"{'seconds':>11}{'TFLOP':>7}{'peak GB':>9}" * 2 + f"{'speed-up':>10}",
    ]
    for stage, optimized in report["ours"].items():
        baseline = report["baseline"][stage]
        cells = (
            f"{usage['seconds']:11.3f}{usage['tflop']:7.1f}{usage['peak_gb']:9.1f}" for usage in (baseline, optimized)
        )
        lines.append(f"{stage:8}{''.join(cells)}{baseline['seconds'] / optimized['seconds']:9.2f}x")
    agreement = report["agreement_db"]
    lines += [
        "",
        f"The baseline in float32 takes {report['baseline_float32']['total']['seconds']:.3f} s: "
        f"a speed-up of {report['speedup_float32']:.2f}x",
        f"Ours agrees with it to {agreement['latents']:.0f} dB in the sampled latents, "
        f"{agreement['pictures']:.0f} dB in the images",
        f"A training iteration of {report['train_preset']}: {report['train_tflop']:.1f} TFLOP on average",
    ]
    if train_run := report.get("train_run"):
        setting = f"{train_run['size']} px, {train_run['precision']}"
        lines.append(
            f"Its costliest, at {setting}: {train_run['seconds']:.2f} s and {train_run['peak_gb']:.1f} GB at the peak"
        )
    if report["dry_run"]:
        lines.append("This was a dry run on tiny networks: the figures mean nothing")
    return "\n".join(lines)
