"""Writes a Parquet file from many small tables, so that a failure never leaves half of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from burnish.errors import BurnishError

GROUP_ROWS = 131072


@contextmanager
def parquet_writer(path: Path, names: Sequence[str]) -> Iterator[Callable[[pa.Table], None]]:
    """Yields a function that appends rows. The first rows fix the types of the columns `names`."""
    partial = path.with_name(f".{path.name}.partial")
    pending: list[pa.Table] = []
    writer: pyarrow.parquet.ParquetWriter | None = None
    rows = 0

    def flush() -> None:
        nonlocal writer, rows
        first = pending[0] if pending else pa.table({name: [] for name in names})
        writer = writer or held.enter_context(pyarrow.parquet.ParquetWriter(partial, first.schema))
        if pending:
            writer.write_table(pa.concat_tables(table.cast(writer.schema) for table in pending))
        pending.clear()
        rows = 0

    def write(table: pa.Table) -> None:
        nonlocal rows
        pending.append(table)
        if (rows := rows + len(table)) >= GROUP_ROWS:
            flush()

    try:
        with ExitStack() as held:
            yield write
            flush()
        partial.replace(path)
    except (OSError, pa.ArrowException) as error:
        raise BurnishError(f"{path} cannot be written: {error}") from error
    finally:
        partial.unlink(missing_ok=True)
