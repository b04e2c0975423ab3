"""One record of cases for each operation, in a module for each family. See `record.py`."""

from roundonce.testing._cases import (
    arithmetic,
    bags,
    cast,
    convolutions,
    embedding,
    functions,
    images,
    index_put,
    layers,
    linalg,
    moments,
    prefixes,
    products,
    reductions,
    scans,
    scatters,
    segments,
    sequences,
    tile,
)

_FAMILIES = (
    arithmetic,
    bags,
    cast,
    convolutions,
    embedding,
    functions,
    images,
    index_put,
    layers,
    linalg,
    moments,
    prefixes,
    products,
    reductions,
    scans,
    scatters,
    segments,
    sequences,
    tile,
)

RECORDS = {record.name: record for family in _FAMILIES for record in family.RECORDS}
