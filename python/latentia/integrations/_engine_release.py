"""Checks an engine's release against the classes that a plug-in derives from the engine's."""

import importlib.metadata
import inspect
import logging
from collections.abc import Callable, Iterator, Sequence

from latentia._core import Error

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def check_release(engine: str, tested: Sequence[str], load: Callable[[], Sequence[type]]) -> None:
    """Raises unless the classes that `load` imports fit the engine; warns if it is untested."""
    installed = importlib.metadata.version(engine)
    found = f"Latentia was tested with {engine} {' and '.join(tested)}, and this is {installed}"
    try:
        problems = [problem for derived in load() for problem in misfits(derived)]
    except (ImportError, AttributeError) as error:
        raise Error(f"{found}, whose interface does not fit: {error}") from error
    if problems:
        raise Error(f"{found}, whose interface does not fit: {'; '.join(problems)}")
    if ".".join(installed.split(".")[:2]) not in tested:
        logging.getLogger(__name__).warning("%s. Its interface fits, so Latentia runs.", found)


def misfits(derived: type) -> Iterator[str]:
    """What the engine would call in vain, and the `@override` methods that it would never call."""
    for name in sorted(getattr(derived, "__abstractmethods__", ())):
        yield f"{derived.__name__} lacks {name}"
    for name, member in vars(derived).items():
        if not getattr(member, "__override__", False):
            continue
        base = next((base for base in derived.__mro__[1:] if name in vars(base)), None)
        if base is None:
            yield f"{derived.__base__.__name__} no longer has {name}"  # type: ignore[union-attr]
            continue
        ours = inspect.signature(getattr(derived, name)).parameters
        if any(each.kind is each.VAR_KEYWORD for each in ours.values()):
            continue
        for each in inspect.signature(getattr(base, name)).parameters.values():
            if each.name not in ours and each.kind not in _VARIADIC:
                yield f"{base.__name__}.{name} now takes {each.name}"
