from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

PeerCall = Callable[[], Tensor]


@dataclass(frozen=True)
class Peer:
    """One way in which another library runs a workload. Ways of one name compete for its time."""

    name: str
    make_calls: Callable[[], Sequence[PeerCall]]
    """Plans, and gives a call for each set. Its result has the elements of our output."""
    tolerance: float = 0.02
    """Looser than Latentia's own: the check is there to show that both solve the same problem."""
