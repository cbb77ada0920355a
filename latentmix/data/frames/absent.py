"""Keep the text of a row of weight zero out of a fit's categories."""

from typing import Any

import numpy as np

from latentmix.data.frames.header import Header


def without_absent_categories(matrix: Any, header: Header, present: np.ndarray) -> tuple[Any, Header]:
    """The codes and header of the `present` rows. In the others, a category that is dropped becomes NaN."""
    if present.all() or not header.has_categories:
        return matrix, header
    matrix, kept_categories = np.array(matrix), list(header.categories)
    for column, categories in enumerate(header.categories):
        if categories is None:
            continue
        codes = np.nan_to_num(matrix[:, column], nan=len(categories)).astype(np.intp)
        is_kept = np.bincount(codes[present], minlength=len(categories) + 1)[:-1] > 0
        is_kept[list(header.declared_codes(column))] = True
        matrix[:, column] = np.append(np.where(is_kept, is_kept.cumsum() - 1, np.nan), np.nan)[codes]
        kept_categories[column] = tuple(categories[code] for code in np.flatnonzero(is_kept)) or None
    return matrix, header._replace(categories=tuple(kept_categories))
