"""Making run.json, and telling whether a run is still the one that it describes."""

from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

from bench.storage import provenance
from bench.storage.records import Manifest

from .plan import Plan
from .request import Request


def describe(request: Request, made: Plan, command: str) -> Manifest:
    return Manifest(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        command=command,
        directory=str(Path.cwd()),
        request=request.model_dump(mode="json"),
        versions=provenance.versions(),
        machine=provenance.machine(request.threads, "cpu"),
        sources={"the source of attribution-bench": provenance.own_source()},
        cells=list(made.cells),
        **made.infos(),
    )


def changes(before: Manifest, now: Manifest) -> list[str]:
    changed = provenance.changes(before.versions, now.versions, values=True)
    changed += [name for name, old in before.sources.items() if now.sources.get(name, old) != old]
    if changed:  # each would show again in most fingerprints
        return changed
    users: dict[str, list[str]] = defaultdict(list)  # of each part that has changed
    for kind in ("tasks", "methods", "metrics"):
        old, new = getattr(before, kind), getattr(now, kind)
        changed += [f"the list of {kind} ({label})" for label in sorted(set(old) ^ set(new))[:3]]
        for label in sorted(set(old) & set(new)):
            parts = provenance.changes(old[label].options, new[label].options, values=True)
            parts += provenance.changes(
                old[label].fingerprint, new[label].fingerprint, values=False
            )
            for part in parts:
                users[part].append(label)
    return changed + [f"{part}, of {', '.join(labels[:3])}" for part, labels in users.items()]
