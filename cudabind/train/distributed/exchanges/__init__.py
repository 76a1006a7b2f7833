"""How ranks share what they have learned."""

from cudabind.train.distributed.exchanges.averaging import AverageParameters
from cudabind.train.distributed.exchanges.encoded import EncodedUpdates
from cudabind.train.distributed.exchanges.gradients import AverageGradients
from cudabind.train.distributed.exchanges.replica import Exchange, Replica, Sharing
from cudabind.train.distributed.exchanges.sharded import ShardedUpdate

__all__ = [
    "AverageGradients",
    "AverageParameters",
    "EncodedUpdates",
    "Exchange",
    "Replica",
    "ShardedUpdate",
    "Sharing",
]
