"""Lets `report` read schema 4 without migrating it, since its service may still be running."""

import sqlalchemy as sql

from sensorserve.feedback.storage import tables

_ADDED = tables.stretches, tables.versions, tables.changes, tables.alarms, tables.refusals


def show_as_current(connection: sql.Connection) -> None:
    """Gives this connection alone temporary, empty stand-ins for what schema 5 added."""
    if connection.info.get(__name__):
        return
    for table in _ADDED:
        columns = (sql.Column(column.name, column.type) for column in table.c)
        sql.Table(table.name, sql.MetaData(), *columns, prefixes=["TEMPORARY"]).create(connection)
    stored = "main." if connection.dialect.name == "sqlite" else ""
    for name, fields in (
        (tables.state.name, f"{tables.SCHEMA_VERSION} AS schema_version, revision"),
        (tables.predictions.name, "*, CAST(NULL AS BIGINT) AS replaced"),
    ):
        view = f"CREATE TEMPORARY VIEW {name} AS SELECT {fields} FROM {stored}{name}"
        connection.exec_driver_sql(view)
    connection.info[__name__] = True
