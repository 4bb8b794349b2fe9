"""The public functions for reading and writing users' files."""

from gmm_jax.data.output import atomic, check_target, is_parquet, is_workbook, plural, printable
from gmm_jax.data.tables import Table, by_name_or_place, read_batches, read_table
from gmm_jax.data.writing import write_table

__all__ = [
    "Table",
    "atomic",
    "by_name_or_place",
    "check_target",
    "is_parquet",
    "is_workbook",
    "plural",
    "printable",
    "read_batches",
    "read_table",
    "write_table",
]
