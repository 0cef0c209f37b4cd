"""A rollout, and the plan for one, laid out for a terminal."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.filesize import decimal

from jetfleet_protocol.program import printable
from jetfleet_protocol.wording import counted, some
from jetfleet_server.cli.output import clock, fields, table
from jetfleet_server.cli.waiting import activity, count_states, explain, progress
from jetfleet_server.models.descriptions import errors_text
from jetfleet_server.rollouts.descriptions import in_service, policy_terms, quality_text, window_texts
from jetfleet_server.schemas.rollout_state import UNDER_WAY
from jetfleet_server.schemas.rollouts import PlannedDevice, PlanView, RolloutView, TargetView, wave_title

SHOWN_DEVICES = 20
SHOWN_NOTES = 12


def next_steps(rollout: RolloutView) -> str:
    commands = [name for name in rollout.commands if name != "pause"]
    needs_person = rollout.state in UNDER_WAY and rollout.state != "running"
    return f"Next: jetfleet rollout {'|'.join(commands)} {rollout.id}" if needs_person else ""


def summary(rollout: RolloutView) -> RenderableType:
    return Group(progress(rollout), next_steps(rollout))


def whole(rollout: RolloutView, every_device: bool = False) -> RenderableType:
    head = {
        "Rollout": f"{rollout.id}, of {rollout.versions}",
        "Note": rollout.note,
        "Selection": (rollout.select or "all devices") + ", and any that match later" * rollout.standing,
        "State": "\n".join(
            filter(
                None,
                [f"{rollout.state.replace('_', ' ')}: {count_states(rollout)}", rollout.reason, next_steps(rollout)],
            )
        ),
        **policy_terms(rollout),
    }
    by_wave: dict[int, Counter[str]] = defaultdict(Counter)
    for target in rollout.devices:
        by_wave[target.wave][target.state.replace("_", " ")] += 1
    waves = [
        (
            wave_title(rollout.wave_names, wave),
            "opened" if wave <= rollout.wave else "not opened",
            ", ".join(f"{n} {state}" for state, n in sorted(counts.items())),
        )
        for wave, counts in sorted(by_wave.items())
    ]
    ordered = sorted(rollout.devices, key=lambda t: (not t.failure, t.state == "queued" or not t.waiting_for, t.wave))
    shown = ordered if every_device else ordered[:SHOWN_DEVICES]
    notes = rollout.timeline if every_device else rollout.timeline[-SHOWN_NOTES:]
    parts = [
        fields(head),
        table(["wave", "", "devices"], waves) if rollout.waves > 1 else None,
        table(
            ["device", "wave", "outcome", "check", "in service", "now"],
            [_row(rollout, target) for target in shown],
        ),
        f"And {len(ordered) - len(shown)} more; --all lists them." if len(shown) < len(ordered) else None,
        printable(explain(rollout)),
        table(["time", "who", "what"], [(clock(note.time), note.who, note.text) for note in notes]),
    ]
    return _spaced(parts)


def plan(plan: PlanView) -> RenderableType:
    groups: dict[tuple[int, str], list[PlannedDevice]] = defaultdict(list)
    for device in (device for device in plan.devices if device.wave):
        groups[device.wave or 0, device.platform or "not reported yet"].append(device)
    rows = [
        (
            wave_title(plan.wave_names, wave),
            platform,
            len(group),
            sum(not d.online for d in group) or None,
            decimal(sum(d.bytes for d in group)),
            some([d.device for d in group]),
        )
        for (wave, platform), group in sorted(groups.items())
    ]
    no_canary = {platform for _, platform in groups} - {
        p for (w, p), group in groups.items() if w == 1 and any(d.online for d in group)
    }
    versions = " and ".join([plan.model, *plan.together])
    head = {
        "Would roll out": f"{versions} to {counted(sum(map(len, groups.values())), 'device')}",
        "Would only join": plan.joins and f"rollout {plan.joins}, which was started with the same settings",
        "To send": f"at most {decimal(sum(device.bytes for device in plan.devices))}",
        "Pinned" if plan.kind == "models" else "Left out": some(
            [device.device for device in plan.devices if not device.wave]
        ),
        "No canary online": "\n".join(sorted(no_canary)) if plan.policy.in_waves else None,
        **policy_terms(plan),
    }
    windows = [(each.group, some(each.devices, 3), *window_texts(each)) for each in plan.windows]
    return _spaced(
        [
            fields(head),
            table(["wave", "platform", "devices", "offline", "to send", "ids"], rows) if rows else None,
            table(["site", "devices", "time zone", "the window opens"], windows) if windows else None,
        ]
    )


def _row(rollout: RolloutView, target: TargetView) -> tuple[object, ...]:
    status = target.status if target.online and target.status and target.status.version == rollout.version else None
    return (
        target.device,
        target.wave,
        target.state.replace("_", " "),
        "\n".join(filter(None, [errors_text(status), quality_text(target, status)])),
        in_service(status),
        target.waiting_for if rollout.subject else activity(target),
    )


def _spaced(parts: Sequence[RenderableType | None]) -> RenderableType:
    return Group(*[piece for part in parts if part for piece in ("", part)][1:])
