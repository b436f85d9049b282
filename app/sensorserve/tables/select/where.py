"""Tests a table's rows with a condition."""

import polars as pl

from sensorserve.common import conditions
from sensorserve.common.conditions import ColumnName, Condition, ConditionError, Operand
from sensorserve.tables.table import Table


def rows_meeting(condition: Condition, table: Table) -> pl.Series:
    """Returns whether each row meets the condition, with null where a missing value decides it."""

    def compare(sign: str, *operands: Operand) -> pl.Expr:
        values = [_values(table, operand) for operand in operands]
        is_text = {side.dtype == pl.String for side in values}
        if len(is_text) > 1 or (True in is_text and sign not in ("=", "==", "!=", "<>")):
            raise ConditionError(
                f"The condition {condition.text!r} takes text for a number. Text can only be "
                "compared with quoted text, by == or !=."
            )
        for column, word in (values, values[::-1]):
            if word.name == "" and True in is_text and word[0] not in column:
                listed = ", ".join(repr(x[:40]) for x in column.drop_nulls().unique().sort()[:8])
                raise ConditionError(f"{column.name!r} never is {word[0]!r}. It has {listed}.")
        return pl.lit(conditions.COMPARISONS[sign](*values))

    return pl.select(condition.evaluate(compare)).to_series()


def _values(table: Table, operand: Operand) -> pl.Series:
    if not isinstance(operand, ColumnName):
        return pl.Series([operand])
    field = table.find(operand.name)
    if field.kind == "time":
        message = f"A condition cannot test the time {field.name!r}."
        raise ConditionError(message, hint="Give --exclude-period.")
    if field.kind == "text" and not field.fault:
        return field.values.alias(field.name)
    return pl.Series(field.name, field.numbers(), nan_to_null=True)
