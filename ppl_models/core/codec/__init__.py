"""Objects to JSON and plain arrays, and back, without running anything that a file names.

Each module covers one group of values. Its ``parts`` gives a value's tag and the simpler values
that it is made of, and its ``BUILDERS`` put them together again. The tags, and the field names of
`storable` classes, are part of the file format.
"""

from ppl_models.core.codec.classes import arguments, storable
from ppl_models.core.codec.tree import Node, decode, encode

__all__ = ["Node", "arguments", "decode", "encode", "storable"]
