import array
import hashlib
from collections.abc import Iterable

from latentia._core import Error

_KEY_BYTES = 8


def prefix_keys(token_ids: Iterable[int], page_size: int, parent: int = 0) -> list[int]:
    """The `PagePool` key of each full page of these tokens. Keys are the same in every process.

    A key names a page's tokens and all before them. `parent` is the key of the page before the
    first, or a salt that keeps apart requests which must not share, as with different adapters.
    """
    if type(page_size) is not int or page_size < 1:
        raise Error(f"page_size is {page_size!r}; it must be a positive integer")
    if not isinstance(parent, int):
        raise Error(f"parent is {parent!r}; it must be an integer")
    try:
        tokens = array.array("q", iter(token_ids))
    except (TypeError, OverflowError) as error:
        raise Error(f"token_ids must be a sequence of integers: {error}") from None

    key = (parent % 256**_KEY_BYTES).to_bytes(_KEY_BYTES, "little")
    keys = []
    for end in range(page_size, len(tokens) + 1, page_size):
        page = tokens[end - page_size : end].tobytes()
        key = hashlib.blake2b(key + page, digest_size=_KEY_BYTES).digest()
        keys.append(int.from_bytes(key, "little"))
    return keys
