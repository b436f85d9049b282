"""The op table: one record for each op, from which come its checks, tests and benchmarks."""

from sensorserve.ops.opinfo import elementwise, mlp, products, programs
from sensorserve.ops.opinfo import normalization as rows
from sensorserve.ops.opinfo.info import OpRecord

OPS: dict[str, OpRecord] = {
    record.name: record
    for family in (elementwise, rows, products, mlp, programs)
    for record in family.RECORDS
}
