"""The op table: one record for each op."""

from sensorserve.ops.mlp import records as mlp
from sensorserve.ops.record import OpRecord

OPS: dict[str, OpRecord] = {record.name: record for record in mlp.RECORDS}
