"""The tables of the GPU check's stages, and of the tile sweep."""

from collections.abc import Mapping
from typing import Any

from benchmarks.report.tables import table


def stage_table(checks: Mapping[str, Any], tests: Mapping[str, Any]) -> str:
    def counts(stage: str) -> str:
        if not (found := tests.get(stage)):
            return "–"
        return f"{found['passed']} / {len(found['mismatches']) + len(found['errors'])}"

    lines = (
        [stage, check["card"], check["outcome"], str(check.get("seconds", "–")), counts(stage)]
        for stage, check in checks.items()
    )
    return table(["stage", "card", "outcome", "seconds", "tests, passed / failed"], lines)


def tile_table(sweeps: Mapping[str, Mapping[str, Any]]) -> str:
    def line(case: str, outcomes: Mapping[str, Any]) -> list[str]:
        seconds = {value: o["seconds"] for value, o in outcomes.items() if "seconds" in o}
        times = {value: f"{1e6 * time:,.1f}" for value, time in seconds.items()}
        fastest = min(seconds, key=seconds.__getitem__, default="–")
        refused = "; ".join(value for value in outcomes if value not in seconds) or "–"
        return [case, times.get("default", "–"), fastest, times.get(fastest, "–"), refused]

    header = "case", "default, µs", "fastest value", "its µs", "wrong or failing values"
    return table(header, (line(case, outcomes) for case, outcomes in sweeps.items()))
