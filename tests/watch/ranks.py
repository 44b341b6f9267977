"""One of two ranks. Rank 1 meets a bad batch at step 3, and both go on without it."""

import copy
import datetime
import sys
import time

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial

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


def explain_late_exchanges(rank, mesh):
    """Rank 1's NaN arrives late, so rank 0 sees it in the exchange only if it waits for that."""

    def summed(x):
        distributed.all_reduce(x)
        return x

    def summed_functionally(x):
        return DTensor.from_local(x, mesh, [Partial()]).full_tensor()

    def swapped(x):
        received = torch.zeros(2)
        for work in [distributed.irecv(received, 1 - rank), distributed.isend(x, 1 - rank)]:
            work.wait()
        return x + received

    for exchange in (summed, summed_functionally, swapped):

        def late(x, exchange=exchange):
            time.sleep(0.3 * rank)
            return exchange(x.sqrt()) * 2

        report = nf.explain(late, torch.tensor([1, 1 - 2 * rank]))
        assert report.phase == ("forward" if rank else "input"), report
        if rank or exchange is not swapped:
            assert report.op.replace("_", "") == ("sqrt" if rank else "allreduce"), report


if __name__ == "__main__":
    rank, wait = int(sys.argv[1]), datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{sys.argv[2]}", wait, 2, rank)
    torch.use_deterministic_algorithms(True)  # fresh buffers then hold NaN, as by chance they may
    mesh = distributed.init_device_mesh("cpu", (2,))
    for wrap in (torch.nn.parallel.DistributedDataParallel, lambda x: fully_shard(x, mesh=mesh)):
        for bad in (-1, 0):
            run(rank, wrap, bad)
    explain_late_exchanges(rank, mesh)
    distributed.destroy_process_group()
