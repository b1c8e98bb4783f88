"""One interface to tall matrices: dense, sparse, computed in blocks, or partitioned by Dask."""

from balancing.data.matrix.column_summary import summarize_columns
from balancing.data.matrix.dask_collections import is_dask_collection
from balancing.data.matrix.dask_inputs import (
    map_dask_rows,
    read_aligned_vector,
    read_matrix,
    read_vector,
)
from balancing.data.matrix.partitioned import PartitionedArray
from balancing.data.matrix.passes import (
    Vector,
    is_sparse,
    make_ones,
    map_and_reduce_blocks,
    map_blocks,
    map_reduce,
    map_rows,
    persist_vector,
    reduce_blocks,
    reduce_partitions,
    transform_lazily,
    transform_matrix,
)
from balancing.data.matrix.protocol import ColumnSummary, Matrix
from balancing.data.matrix.sparse import SparseMatrix, is_sparse_input, select_rows, validate_rows
