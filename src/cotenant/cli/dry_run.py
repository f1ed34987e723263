"""Lists what `run` would start."""

from cotenant.report.formats import Format, print_rows
from cotenant.spec.estimate import in_words
from cotenant.stack.preview import Preview
from cotenant.stack.progress import say

_PLACE = ("round", "arm", "mode", "tenants")
_SECONDS = ("start_up_s", "load_s", "faults_s", "device_s")


def say_estimate(preview: Preview) -> None:
    for trace in {
        p.trace.name: p.trace for p in preview.plans if p.trace and p.trace.left_out
    }.values():
        total = trace.left_out + sum(trace.requests_by_tenant)
        say(
            f"trace_max_tokens leaves out {trace.left_out} of the {total} requests of {trace.name}."
        )
    if preview.turns:
        say(in_words([turn.estimate for turn in preview.turns]))


def print_preview(preview: Preview, form: Format) -> None:
    rows = [
        [
            position,
            *(getattr(turn, name) for name in _PLACE),
            turn.estimate.runs,
            *(round(getattr(turn.estimate, name)) for name in _SECONDS),
            "earlier runs" if turn.estimate.from_earlier_runs else "defaults",
        ]
        for position, turn in enumerate(preview.turns, start=1)
    ]
    print_rows(["position", *_PLACE, "runs", *_SECONDS, "start_up_from"], rows, form)
    for arm, reason in preview.skipped.items():
        say(f"Leaving out {arm}: {reason}")
    say_estimate(preview)
