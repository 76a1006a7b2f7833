"""Calls `train.fit` under a launcher. Each function prints "passed" on every rank."""

import os
import signal
import sys

import numpy as np

import cudabind as cb
from cudabind import train
from support import sharing
from support.rules import caffe
from support.sharing import EXCHANGES, SGD, STEP, Layered, joined

RANK, SIZE, _ = cb.Comm.launched()
SHARES = sharing.shares_of([[4] * 9 + [2] * rank for rank in range(SIZE)])


def weights_of(data, exchange, **settings):
    with train.fit(lambda it: Layered(it.stream), data, SGD, exchange=exchange, **settings) as fitted:
        assert fitted.rank == RANK
        return fitted.model.weights(fitted.stream)


def against_references():
    steps = sharing.steps_of(SHARES)
    alone = caffe(map(joined, steps), "SGD", sharing.RATE, mu=sharing.MOMENTUM)[0]
    dealt = [batch for step in steps[:9] for batch in step]
    for data, exchange, expected in [
        (None, EXCHANGES["gradients"], alone),
        (None, EXCHANGES["sharded"], alone),
        (None, EXCHANGES["averaging"], sharing.averaged(steps, 3, True)),
        (dealt, train.EncodedUpdates(STEP, density=None), sharing.encoded(steps[:9], STEP)),
    ]:
        np.testing.assert_allclose(weights_of(data or (lambda it: SHARES[it.rank]), exchange), expected)


def until_terminated(folder):
    """The launcher passes the signal on to every rank."""

    class Terminator(train.Callback):
        def on_step_end(self, solver):
            if solver.iteration == 10:
                os.kill(os.getppid(), signal.SIGTERM)

    callbacks = [Terminator(), train.Snapshots(folder)]
    weights_of(joined(SHARES[0]), EXCHANGES["sharded"], batch_size=4, max_iter=10**6, callbacks=callbacks)


def beside_ddp():
    import torch
    from torch import nn

    from cudabind.torch import TorchModel

    def module():
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Linear(20, 600),
            nn.Tanh(),
            nn.Linear(600, 2000),
            nn.Tanh(),
            nn.Linear(2000, 600),
            nn.Linear(600, 3),
        )

    def flat(net):
        return torch.cat([each.detach().flatten() for each in net.parameters()]).cpu().numpy()

    random, loss = np.random.default_rng(0), nn.functional.cross_entropy
    data = random.normal(size=(96, 20)).astype("float32"), random.integers(0, 3, 96)

    def by_torch(net, source):
        optimizer = torch.optim.SGD(net.parameters(), 0.01, 0.9, weight_decay=0.01)
        for batch in source:
            x, y = (torch.from_numpy(each).cuda() for each in batch)
            optimizer.zero_grad()
            loss(net(x), y).backward()
            optimizer.step()
        return flat(net)

    torch.distributed.init_process_group("nccl")
    ddp = nn.parallel.DistributedDataParallel(module().cuda())
    theirs = by_torch(ddp, train.ArraySource(data, 16 // SIZE, True, 0, RANK, SIZE, 2))
    torch.distributed.destroy_process_group()
    alone = by_torch(module().cuda(), train.ArraySource(data, 16, True, epochs=2))
    assert abs(theirs - flat(module())).max() > 1e-3
    for exchange in (train.AverageGradients(bucket_bytes=1 << 20), train.ShardedUpdate()):
        optimizer, settings = train.SGD(0.01, 0.9, weight_decay=0.01), {"batch_size": 16, "epochs": 2}
        with train.fit(
            lambda it: TorchModel(module(), loss, it.stream), data, optimizer, exchange=exchange, **settings
        ) as it:
            ours = flat(it.model.module)
        print(f"{exchange}: {abs(ours - theirs).max():.1e} from DDP", file=sys.stderr)
        for expected in (theirs, alone):
            np.testing.assert_allclose(ours, expected, atol=2e-6, rtol=0)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    os.write(1, b"passed\n")
