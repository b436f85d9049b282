import pytest

from sensorserve.tables.options import ReadOptions
from sensorserve.tables.read import read_tables


@pytest.fixture
def read_all(tmp_path):
    def read_all(*contents, hold=True, **options):
        paths = [tmp_path / f"export{i or ''}" for i in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_tables(paths, ReadOptions(**options), hold=hold)

    return read_all


@pytest.fixture
def read(read_all):
    def read(*contents, **options):
        (table,) = read_all(*contents, **options)
        return table

    return read
