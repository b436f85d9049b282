"""Stores the journal. It raises no revision. Every call blocks, and may raise StoreError."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec
import sqlalchemy as sql

from sensorserve.feedback.journal import (
    AlarmEntry,
    Change,
    Findings,
    Refusal,
    Verdicts,
    VersionFacts,
    VersionHistory,
)
from sensorserve.feedback.observation import Selection, from_microseconds, microseconds
from sensorserve.feedback.storage.database import Database, limit_waits, to_json, where
from sensorserve.feedback.storage.retention import note_delay
from sensorserve.feedback.storage.tables import (
    alarms,
    assets,
    changes,
    observations,
    refusals,
    state,
    versions,
)

_alarm, _refusal, _sample = alarms.c, refusals.c, observations.c
_decode_change = msgspec.json.Decoder(Change).decode
_decode_facts = msgspec.json.Decoder(VersionFacts).decode


def add_change(
    connection: sql.Connection, revision: int, model: str, asset: str, change: Change
) -> None:
    """Notes a change to the correction, in the transaction that makes it."""
    row = {"number": revision, "model": model, "asset": asset, "change": to_json(change)}
    connection.execute(changes.insert(), row)


class JournalStore:
    """The database's journal of versions, alarms, refusals and changes to the correction."""

    def __init__(self, database: Database) -> None:
        self._connect = database.connect

    def versions(self, model: str) -> VersionHistory:
        """Returns each version's facts, and since when the service has had it."""
        with self._connect() as connection:
            return _versions(connection, model)

    def changes(self, model: str, asset: str) -> list[Change]:
        """Returns all of an asset's changes of controls and restored values, oldest first."""
        query = sql.select(changes.c.change).where(*where(changes, Selection(model, asset)))
        with self._connect() as connection:
            return [*map(_decode_change, connection.scalars(query.order_by(changes.c.number)))]

    def alarms(self, model: str, asset: str) -> list[AlarmEntry]:
        """Returns all of an asset's alarms, oldest first."""
        query = alarms.select().where(*where(alarms, Selection(model, asset)))
        with self._connect() as connection:
            rows = connection.execute(query.order_by(_alarm.raised, _alarm.output, _alarm.kind))
            return [
                AlarmEntry(
                    *(row.kind, row.output or None, from_microseconds(row.raised)),
                    *(row.cleared and from_microseconds(row.cleared), row.version, row.reason),
                )
                for row in rows
            ]

    def refusals(self, selection: Selection) -> Verdicts:
        """Returns each version's last verdict on the values that it does not apply."""
        verdicts: Verdicts = {}
        with self._connect() as connection:
            for row in connection.execute(refusals.select().where(*where(refusals, selection))):
                by_version = verdicts.setdefault((row.number, row.output), {})
                by_version[row.version] = Refusal(row.refused, row.reason)
        return verdicts

    def alarmed_assets(self, model: str) -> set[str]:
        """Returns the assets that have an alarm which has not cleared."""
        query = sql.select(_alarm.asset).where(_alarm.model == model, _alarm.cleared.is_(None))
        with self._connect() as connection:
            return set(connection.scalars(query))

    def add_versions(self, model: str, known: Mapping[str, VersionFacts]) -> None:
        """Notes the versions that are new, or whose number now means another."""
        with self._connect() as connection:
            _take_turn(connection)
            stored, now = _versions(connection, model), microseconds(datetime.now(UTC))
            for version, facts in known.items():
                if version not in stored or stored[version][-1][1] != facts:
                    row = {"model": model, "version": version, "since": now}
                    connection.execute(versions.insert().values(**row, facts=to_json(facts)))
                    note_delay(connection, model, facts.lab_delay)

    def agrees(self, model: str, asset: str, findings: Findings) -> bool:
        """Returns whether `update` would have nothing to write."""
        with self._connect() as connection:
            return next(_updates(connection, model, asset, findings), None) is None

    def update(self, model: str, asset: str, findings: Findings, revision: int) -> bool:
        """Writes what differs from the findings, and returns whether they were current.

        They take in all that was stored by `revision`. If the asset has changed since, nothing is
        written, so a worker that is behind cannot undo another's entries.
        """
        changed = sql.select(assets.c.revision).where(*where(assets, Selection(model, asset)))
        with self._connect() as connection:
            _take_turn(connection)
            if (connection.scalar(changed) or 0) > revision:
                return False
            for statement in [*_updates(connection, model, asset, findings)]:
                connection.execute(statement)
        return True


def _take_turn(connection: sql.Connection) -> None:
    """Waits for the lock that changes take, without raising the revision."""
    limit_waits(connection)
    connection.execute(state.update().values(revision=state.c.revision))


def _versions(connection: sql.Connection, model: str) -> VersionHistory:
    history: VersionHistory = {}
    query = versions.select().where(versions.c.model == model).order_by(versions.c.since)
    for row in connection.execute(query):
        entry = from_microseconds(row.since), _decode_facts(row.facts)
        history.setdefault(row.version, []).append(entry)
    return history


def _updates(
    connection: sql.Connection, model: str, asset: str, findings: Findings
) -> Iterator[Any]:
    """Yields the statements that make the journal agree with the findings."""
    now, is_raised = microseconds(datetime.now(UTC)), _alarm.cleared.is_(None)
    of_asset = *where(alarms, Selection(model, asset)), is_raised
    query = sql.select(_alarm.kind, _alarm.output).where(*of_asset)
    raised = {(kind, output) for kind, output in connection.execute(query)}
    for kind, output in raised - findings.alarms.keys():
        this = *of_asset, _alarm.kind == kind, _alarm.output == output
        yield alarms.update().where(*this).values(cleared=now)
    for kind, output in findings.alarms.keys() - raised:
        key = {"model": model, "asset": asset, "kind": kind, "output": output, "raised": now}
        reason = _storable(findings.alarms[kind, output])
        yield alarms.insert().values(**key, version=findings.version, reason=reason)
    for output in findings.refusals:
        yield from _refusal_updates(connection, model, asset, output, findings)


def _refusal_updates(
    connection: sql.Connection, model: str, asset: str, output: str, findings: Findings
) -> Iterator[Any]:
    """Yields those for one output's values. They leave other versions' verdicts alone."""
    judged, frozen = Selection(model, asset, findings.oldest.get(output)), findings.frozen_revision
    own = _refusal.output == output, _refusal.version == findings.version
    of_output = *where(refusals, judged), *own
    query = sql.select(_sample.id, refusals).where(*of_output, _sample.number == _refusal.number)
    stored = {row.id: row for row in connection.execute(query)}
    found = {
        k: Refusal(r.refused, _storable(r.reason)) for k, r in findings.refusals[output].items()
    }
    for key, row in stored.items():
        # While it is frozen, a replay skips some values between the freeze and the latest ones.
        is_skipped = key not in found and frozen is not None and row.number > frozen
        if is_skipped or found.get(key) == (row.refused, row.reason):
            found.pop(key, None)
        else:
            this = *of_output, _refusal.microseconds == row.microseconds
            yield refusals.delete().where(*this, _refusal.number == row.number)
    query = sql.select(_sample.id, _sample.microseconds, _sample.number)
    query = query.where(*where(observations, judged), _sample.id.in_(found))
    for key, time, number in connection.execute(query).all():
        row_of = model, asset, output, time, number, findings.version, *found[key]
        yield refusals.insert().values(row_of)


def _storable(text: str) -> str:
    """PostgreSQL's text cannot hold a NUL, which a category's label may."""
    return text.replace("\0", "\ufffd")
