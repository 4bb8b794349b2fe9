"""A Parquet file, or a folder of them, in batches that all have the same types."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyarrow.fs import LocalFileSystem

from gmm_jax.data import tables
from gmm_jax.data.names import index_columns


def read_parquet(path: Path) -> Iterator[tuple[pa.Table, list[str]]]:
    """Each batch, and the names of its columns that are a pandas index."""
    # This teaches Arrow the types that pandas stores, such as periods.
    pd.io.parquet.get_engine("pyarrow")
    local = LocalFileSystem()
    fragments = list(_folder(path, local).get_fragments())
    types = _shared_types([fragment.physical_schema for fragment in fragments])
    ranges = [_stored_range(f.physical_schema, f.metadata.num_rows) for f in fragments]
    # Numbers that count each file's rows from 0, or that some files lack, tell nothing.
    telling = all(r is not None for r in ranges) and any(
        r.name is not None or (r.start, r.step) != (0, 1) for r in ranges
    )
    for fragment, labels in zip(fragments, ranges, strict=True):
        keys, done = ds.get_partition_keys(fragment.partition_expression), 0
        with pq.ParquetFile(
            fragment.path, filesystem=local, pre_buffer=False, buffer_size=2**20
        ) as file:
            schema = file.schema_arrow
            common = pa.schema([f.with_type(types.get(f.name, f.type)) for f in schema])
            index = [name for name in index_columns(schema) if isinstance(name, str)]
            categories = _categories(schema)
            for part in file.iter_batches(tables.BATCH_CELLS // max(1, len(file.schema)) + 1):
                table = pa.Table.from_batches([part], schema)
                table = table.cast(common) if types else table
                table = _with_categories(table, categories)
                for name in sorted(keys.keys() - set(table.column_names)):
                    key = pa.repeat(keys[name], len(table)).dictionary_encode()
                    table = table.append_column(name, key)
                if telling and labels.name not in table.column_names:
                    index = ["__index_level_0__" if labels.name is None else str(labels.name)]
                    some = np.asarray(labels[done : (done := done + len(table))])
                    table = table.append_column(index[0], pa.array(some))
                yield table, index


def _folder(path: Path, local: LocalFileSystem) -> ds.Dataset:
    """Arrow would read the partition keys 007 and 7 as one number, so such keys stay text."""
    opened = partial(ds.dataset, str(path.resolve()), filesystem=local)
    folder = opened(partitioning="hive")
    codes = {key for file in folder.files for key in re.findall(r"([^/=]+)=[-+]?0\d+/", file)}
    if not codes:
        return folder
    keys = [f.with_type(pa.string()) if f.name in codes else f for f in folder.partitioning.schema]
    return opened(partitioning=ds.partitioning(pa.schema(keys), flavor="hive"))


def _shared_types(schemas: list[pa.Schema]) -> dict[str, pa.DataType]:
    """Types that hold every file's values, if the files differ."""
    if all(schema.equals(schemas[0]) for schema in schemas):
        return {}
    try:
        return {f.name: f.type for f in pa.unify_schemas(schemas, promote_options="permissive")}
    except pa.ArrowTypeError as error:
        raise ValueError(f"The Parquet files disagree ({error}). Make them agree.") from None


def _categories(schema: pa.Schema) -> set[str]:
    """Arrow restores only categories of text. pandas has noted the others."""
    noted = (schema.pandas_metadata or {}).get("columns", [])
    return {column["field_name"] for column in noted if column["pandas_type"] == "categorical"}


def _with_categories(table: pa.Table, names: set[str]) -> pa.Table:
    for i, field in enumerate(table.schema):
        if field.name in names and not pa.types.is_dictionary(field.type):
            table = table.set_column(i, field.name, table[i].dictionary_encode())
    return table


def _stored_range(schema: pa.Schema, rows: int) -> Any:
    """The `RangeIndex` that pandas stored as three numbers and not as a column, or None."""
    for entry in index_columns(schema):
        if isinstance(entry, dict):
            labels = pd.RangeIndex(entry["start"], entry["stop"], entry["step"], name=entry["name"])
            return labels if len(labels) == rows else None
    return None
