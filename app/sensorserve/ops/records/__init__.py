"""The op table: one record for each op, from which come its checks, tests and benchmarks."""

from sensorserve.ops.records import elementwise, mlp, products, rows
from sensorserve.ops.records.record import OpRecord

OPS: dict[str, OpRecord] = {
    record.name: record
    for family in (elementwise, rows, products, mlp)
    for record in family.RECORDS
}
