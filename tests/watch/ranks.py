"""One of two ranks. Rank 1 meets a bad batch at step 3, and both go on without it."""

import copy
import datetime
import sys

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard

import nanproof as nf


def run(rank, wrap, bad):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    twin, data = copy.deepcopy(model), 1 + torch.rand(2, 6, 3, 4)[rank]
    data[3, 1] = bad if rank else 1

    def step_of(model):
        model = wrap(model)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)

        def step(x):
            optimizer.zero_grad()
            loss = (model(x).square() * x[:, :2]).sqrt().mean()
            loss.backward()
            distributed.all_reduce(loss.detach().clone())  # as for a log
            optimizer.step()

        return step

    plain, watched = step_of(twin), nf.watch(step_of(model))
    for x in data:
        try:
            watched(x)
        except nf.NonFiniteError as error:
            report = error.explanation
            print(str(error).splitlines()[0], report.op, report.phase)
        else:
            plain(x)
    pairs = zip(model.parameters(), twin.parameters(), strict=True)
    assert all(torch.equal(*[getattr(x, "_local_tensor", x) for x in pair]) for pair in pairs)


if __name__ == "__main__":
    rank, wait = int(sys.argv[1]), datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{sys.argv[2]}", wait, 2, rank)
    mesh = distributed.init_device_mesh("cpu", (2,))
    for wrap in (torch.nn.parallel.DistributedDataParallel, lambda x: fully_shard(x, mesh=mesh)):
        for bad in (-1, 0):
            run(rank, wrap, bad)
    distributed.destroy_process_group()
