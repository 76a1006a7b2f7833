"""How ranks share what they have learned."""

from cudabind.train.exchanges.averaging import AverageParameters
from cudabind.train.exchanges.encoded import EncodedUpdates
from cudabind.train.exchanges.gradients import AverageGradients
from cudabind.train.exchanges.protocol import Exchange, Sharing
from cudabind.train.exchanges.replica import Replica
from cudabind.train.exchanges.sharded import ShardedUpdate

__all__ = [
    "AverageGradients",
    "AverageParameters",
    "EncodedUpdates",
    "Exchange",
    "Replica",
    "ShardedUpdate",
    "Sharing",
]
