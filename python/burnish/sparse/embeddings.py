"""Exports a click model's embeddings to Parquet, under the categories that their keys were made from."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from burnish.notices import notice
from burnish.ranks.collectives import Ranks
from burnish.runs.folder import require_shared
from burnish.sparse.columns import category_items, category_keys
from burnish.sparse.parquet import GROUP_ROWS, parquet_writer
from burnish.sparse.record import ModelRecord
from burnish.sparse.schema import Schema
from burnish.sparse.sources import ClickDataset
from burnish.sparse.table import SparseTable

TEXT_FORMATS = (None, "criteo")  # The others are slot text, which has nothing but keys.
_OPERATION = "exporting the embeddings"
_COLUMNS = pa.schema(
    {
        "column": pa.string(),
        "value": pa.large_string(),
        "key": pa.uint64(),
        "embedding": pa.large_list(pa.float32()),
        "first_order_weight": pa.float32(),
        "shows": pa.float32(),
        "clicks": pa.float32(),
    }
)


def write_embeddings(
    path: Path, table: SparseTable, record: ModelRecord, source: ClickDataset | None, ranks: Ranks
) -> None:
    """All ranks call this. Each writes its own rows, and the main process joins their files."""
    require_shared(path.parent, ranks)
    parts = [path.with_name(f".{path.name}.{rank}") for rank in range(ranks.launch.size)]

    def write_own() -> int:
        unnamed = 0
        with parquet_writer(parts[ranks.launch.rank] if len(parts) > 1 else path, _COLUMNS.names) as write:
            write(_COLUMNS.empty_table())
            for rows in _own_rows(table, record, source):
                unnamed += rows["value"].null_count
                write(rows)
        return unnamed

    def join() -> None:
        with parquet_writer(path, _COLUMNS.names) as write:
            write(_COLUMNS.empty_table())
            for batch in (
                batch for part in parts for batch in pyarrow.parquet.ParquetFile(part).iter_batches()
            ):
                write(pa.table(batch))

    try:
        unnamed = sum(ranks.all_gather(ranks.run_on_all(_OPERATION, write_own), _OPERATION))
        if len(parts) > 1:
            ranks.run_on_main(_OPERATION, join)
    finally:
        parts[ranks.launch.rank].unlink(missing_ok=True)
    if unnamed:
        notice(
            f"{unnamed:,} rows of {path} have a key but no value, since their categories were not found. "
            "Give all the data that the model has trained on as embeddings_dataset_name"
        )


def _own_rows(table: SparseTable, record: ModelRecord, source: ClickDataset | None) -> Iterator[pa.Table]:
    schema, has_text = record.schema, (source or record).text_format in TEXT_FORMATS
    categories = (
        _distinct(source.cells(list(filter(None, schema.widths)), schema), schema)
        if source and has_text
        else {}
    )
    for slot, name in enumerate(schema.widths):
        if not name:
            continue  # A model with no categories has one constant row, which is its bias.
        rows = {key: value.numpy() for key, value in table.rows(slot).items()}
        keys = pa.array(rows["keys"].view(np.uint64))
        values = _values_of(keys, categories.pop(name, None)) if has_text else keys.cast(pa.large_string())
        for start in range(0, len(keys), GROUP_ROWS):
            part = slice(start, start + GROUP_ROWS)
            weights = rows["values"][part]
            count, vectors = len(weights), weights[:, int(table.first_order) :]
            columns = [
                pa.repeat(name, count),
                values[part],
                keys[part],
                pa.LargeListArray.from_arrays(np.arange(count + 1) * vectors.shape[1], vectors.flatten()),
                pa.array(weights[:, 0]) if table.first_order else pa.nulls(count, pa.float32()),
                rows["shows"][part],
                rows["clicks"][part],
            ]
            yield pa.table(columns, schema=_COLUMNS)


def _distinct(batches: Iterable[pa.RecordBatch], schema: Schema) -> dict[str, pa.Array]:
    """Returns each column's categories as text, in the order in which they first occur."""
    found: dict[str, list[pa.Array]] = {}
    for batch in batches:
        for name in batch.schema.names:
            pieces = found.setdefault(name, [])
            pieces.append(
                category_items(batch[name], name, schema)[1].drop_null().unique().cast(pa.large_string())
            )
            if sum(map(len, pieces)) > 2 * len(pieces[0]) + GROUP_ROWS:
                pieces[:] = [pa.chunked_array(pieces).unique()]
    return {name: pa.chunked_array(pieces).unique() for name, pieces in found.items()}


def _values_of(keys: pa.Array, categories: pa.Array | None) -> pa.Array:
    if categories is None:
        return pa.nulls(len(keys), pa.large_string())
    return categories.take(pc.index_in(keys, pa.array(category_keys(categories).view(np.uint64))))
