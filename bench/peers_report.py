"""Turns the rounds that peers.py measured into figures, verdicts on the targets, and a table."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from peers_contenders import CONTENDERS, OURS, Contender

Result = dict[str, Any]


class Target(NamedTuple):
    workload: str
    figure: str  # a rate must reach the ratio, and a latency must not exceed it
    peers: str  # the ratio is to the best of the peers whose names have these words
    ratio: float
    kind: str = "target"


TARGETS = [
    Target("decode", "passes_per_s", "reused buffer", 1.0),
    Target("kv", "passes_per_s", "reused buffer", 1.0),
    Target("large", "passes_per_s", "reused buffer", 1.0),
    Target("token", "passes_per_s", "pyzmq", 3.0),
    Target("token", "p99_us", "pyzmq", 1.0),
    Target("token", "passes_per_s", "iceoryx2", 1.0, "aim"),
    Target("token-busy", "passes_per_s", "pyzmq", 1.0),
]


class Round(NamedTuple):
    passes_per_s: float
    p50_us: float
    p99_us: float

    @classmethod
    def from_times(cls, times: list[float]) -> Round:
        """Takes the time in seconds at the start, and after each pass."""
        p50, p99 = np.percentile(np.diff(times) * 1e6, [50, 99], method="inverted_cdf")
        return cls((len(times) - 1) / (times[-1] - times[0]), float(p50), float(p99))


def summarize(workload: str, contender: Contender, size: int, rounds: list[Round], verified: int) -> Result:
    rates = [one.passes_per_s for one in rounds]
    result: Result = {
        "workload": workload,
        "contender": contender.name,
        "keeps": contender.keeps,
        "passes_per_s": statistics.median(rates),
        "gbps": statistics.median(rates) * size / 1e9,
        "rounds": rates,
        "verified_passes": verified,
    }
    if workload.startswith("token"):  # a round of any other has too few passes for a p99
        for figure in "p50_us", "p99_us":
            result[f"rounds_{figure}"] = [getattr(one, figure) for one in rounds]
            result[figure] = statistics.median(result[f"rounds_{figure}"])
    return result


def add_ratios(results: list[Result]) -> None:
    """Compares each result of one workload with the fastest peers. A ratio to no peer is None."""
    peers = [r for r in results if OURS not in r["contender"]]
    keeping = [r for r in peers if r["keeps"]]
    for key, rivals in ("ratio_to_best", peers), ("ratio_to_best_keeping", keeping):
        for r in results:
            r[key] = r["passes_per_s"] / max(rival["passes_per_s"] for rival in rivals) if rivals else None


def check_targets(results: list[Result]) -> Iterator[dict[str, Any]]:
    """Gives a verdict on each target whose peers were all measured, since the best could be any of them."""
    for target in TARGETS:
        measured = {r["contender"]: r[target.figure] for r in results if r["workload"] == target.workload}
        peers = [contender.name for contender in CONTENDERS if target.peers in contender.name]
        if not all(peer in measured for peer in peers):
            continue
        is_rate = target.figure == "passes_per_s"
        best = (max if is_rate else min)(peers, key=measured.__getitem__)
        for ours in (name for name in measured if OURS in name):
            ratio = measured[ours] / measured[best]
            yield {
                "workload": target.workload,
                "contender": ours,
                "peer": best,
                "figure": target.figure,
                "ratio": ratio,
                "target": target.ratio,
                "kind": target.kind,
                "met": ratio >= target.ratio if is_rate else ratio <= target.ratio,
            }


def _cell(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def _verdict(t: dict[str, Any]) -> str:
    figure, bound = ("rate", "at least") if t["figure"] == "passes_per_s" else ("p99", "at most")
    ratio = f"{t['contender']}: {figure} {t['ratio']:.2f} of {t['peer']}"
    return f"{t['workload']}, {ratio}; {t['kind']} {bound} {t['target']}, {'met' if t['met'] else 'MISSED'}"


def table(report: dict[str, Any]) -> str:
    row = "{:<12}{:<38}{:<6}{:>9}{:>16}{:>9}{:>9}{:>7}{:>9}{:>17}".format
    lines = [", ".join(f"{name} {value}" for name, value in report["machine"].items())]
    lines += [f"{name} is left out, because {reason}." for name, reason in report["left_out"].items()]
    titles = "WORKLOAD,CONTENDER,KEEPS,PASSES/S,MIN-MAX,P50 US,P99 US,GB/S,TO BEST,TO BEST KEEPING"
    lines += ["", row(*titles.split(","))]
    for r in report["results"]:
        cells = [r["workload"], r["contender"], "yes" if r["keeps"] else "no"]
        cells += [f"{r['passes_per_s']:.1f}", f"{min(r['rounds']):.0f}-{max(r['rounds']):.0f}"]
        cells += [_cell(r.get(key), 1) for key in ("p50_us", "p99_us")]
        cells += [_cell(r[key], 2) for key in ("gbps", "ratio_to_best", "ratio_to_best_keeping")]
        lines.append(row(*cells))
    lines += [
        "",
        "PASSES/S, P50 and P99 are medians of the rounds. A pass's latency runs from its send until it is done.",
        "KEEPS: the consumer may keep a pass, which otherwise the next one overwrites. With iceoryx2 it may keep",
        "only as many as the service was created for. token-busy is token beside two processes that spin.",
        "The ratios are to the fastest peer of this run, and to the fastest that keeps.",
        "",
    ]
    lines += [_verdict(target) for target in report["targets"]]
    if report["shrink"] > 1:
        lines.append(
            f"Every size was divided by {report['shrink']}, so these are not the workloads' figures."
        )
    return "\n".join(lines)
