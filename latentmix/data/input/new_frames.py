"""Write sampled rows as a data frame."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from latentmix.data.frames.filling import filled_frame
from latentmix.data.frames.header import Header
from latentmix.data.frames.reading import as_narwhals, column_names, is_frame, named_columns
from latentmix.data.input.arrays import checked_choice
from latentmix.data.input.new_rows import check_width


def frame_like(like: Any, matrix: np.ndarray, header: Header | None) -> Any:
    """New rows as a frame of a library that is named, or with the order and the types of a given frame."""
    header = header or Header.of_numbers(column_names(like) or [str(at) for at in range(matrix.shape[1])])
    if isinstance(like, str):
        return _new_frame(like, matrix, header)
    if not is_frame(like) or len(like) == 0:
        raise TypeError(
            f'frame must be a data frame with a row, or "pandas", "polars" or "pyarrow", not {like!r:.60}.'
        )
    wanted = set(column_names(named_columns(like, header.names, "frame")) or ())
    like = named_columns(like, tuple(name for name in column_names(like) or () if name in wanted), "frame")
    check_width(np.empty((0, len(wanted))), matrix.shape[1], "frame")
    copies = nw.maybe_reset_index(as_narwhals(like)[np.zeros(len(matrix), np.intp)]).to_native()
    return filled_frame(copies, np.ones(matrix.shape, bool), matrix, header, rounds=True)


def _new_frame(library: str, matrix: np.ndarray, header: Header) -> Any:
    backend: Any = checked_choice(library, "frame", ("pandas", "polars", "pyarrow"))
    columns = {}
    for name, categories, cells in zip(header.names, header.categories, matrix.T, strict=True):
        values = cells if categories is None else np.array(categories)[cells.astype(np.intp)]
        columns[name if library == "pandas" else str(name)] = values
    return nw.from_dict(columns, backend=backend).to_native()  # type: ignore[arg-type]
