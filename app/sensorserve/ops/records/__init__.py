"""The op table: one record for each op, from which come its checks, tests and benchmarks."""

from sensorserve.ops.record import OpRecord
from sensorserve.ops.records import elementwise, mlp, products, programs, rows

OPS: dict[str, OpRecord] = {
    record.name: record
    for family in (elementwise, rows, products, mlp, programs)
    for record in family.RECORDS
}
