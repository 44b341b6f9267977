"""Run the output layer with its weight split by class, in a process that a test starts."""

import math
import re
import sys

import numpy as np
from numpy.testing import assert_allclose

import nanproof as nf

BATCH, LENGTH, FEATURES, CHUNK = 2, 6, 3, 4


def inputs(classes):
    rng = np.random.default_rng(0)
    shapes = (BATCH, LENGTH, FEATURES), (classes, FEATURES), classes, (BATCH, LENGTH, 1)
    hidden, weight, bias, temperature = (rng.standard_normal(s, np.float32) for s in shapes)
    labels = rng.integers(1, classes, (BATCH, LENGTH), np.int32)
    hidden[0, 1], labels[0, 1], weight[0], bias[0] = np.nan, -100, np.nan, -np.inf
    return [hidden, weight, bias, 0.5 + abs(temperature)], labels


def objective(hidden, weight, bias, temperature, labels):
    options = {"bias": bias, "chunk_size": CHUNK}
    loss = nf.linear_cross_entropy(hidden, weight, labels, **options)
    log_probs, entropy = nf.linear_log_prob(
        hidden, weight, labels, softcap=5.0, temperature=temperature, return_entropy=True, **options
    )
    return 3 * loss + (log_probs * entropy).sum()


def assert_close(found, expected):
    for mine, whole in zip(found, expected, strict=True):
        assert_allclose(mine, whole, 1e-4, 1e-5, equal_nan=False)


def on_torch(rank, ranks, store):
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    from nanproof_conformance._backends.torch.runner import _watch_collectives

    def step(floats, labels):
        value = objective(*[x.requires_grad_() for x in floats], labels)
        return [value.detach(), *torch.autograd.grad(value, floats)]

    rank, ranks, classes = int(rank), int(ranks), 201  # the shards are uneven
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    floats, labels = inputs(classes)
    floats, labels = [torch.tensor(x) for x in floats], torch.tensor(labels)
    expected = step([x.clone() for x in floats], labels)
    mesh, whole, split = init_device_mesh("cpu", (ranks // 2, 2)), Replicate(), Shard(0)
    # The mesh's second axis splits the classes, and the rows too, which have to be gathered.
    by_row, by_class, moved = [split if ranks > 2 else whole, split], [whole, split], []
    placements = by_row, by_class, by_class, by_row, by_row
    *shards, own = map(distribute_tensor, [*floats, labels], [mesh] * 5, placements)
    with _watch_collectives(moved), nf.record_routes() as routes:
        found = step(shards, own)
    assert {r.name for r in routes if r.operation.startswith("linear")} == {"chunked"}
    assert ranks > 2 or max(moved) < classes // 2, moved
    assert [x.placements for x in found[1:]] == [x.placements for x in shards]
    assert_close([x.full_tensor() for x in found], expected)
    torch.distributed.destroy_process_group()


def on_jax():
    import jax
    from jax.sharding import AxisType, NamedSharding, PartitionSpec

    jax.config.update("jax_num_cpu_devices", 4)
    classes, step = 200, jax.jit(jax.value_and_grad(objective, (0, 1, 2, 3)))
    floats, labels = inputs(classes)
    expected = jax.tree.leaves(step(*floats, labels))
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("rows", "classes"), axis_types=(kind, kind))
        axes = "rows", "classes", "classes", "rows", "rows"
        shardings = [NamedSharding(mesh, PartitionSpec(axis)) for axis in axes]
        arrays = jax.device_put([*floats, labels], shardings)
        with jax.set_mesh(mesh):
            compiled = step.lower(*arrays).compile()
            found = jax.tree.leaves(compiled(*arrays))
        assert_close(found, expected)
        assert found[2].sharding.is_equivalent_to(shardings[1], 2)
        # Only the weight's gradient is large, and that is summed over the rows, as a shard.
        pattern = r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\("
        for types, collective in re.findall(pattern, compiled.as_text()):
            for shape in re.findall(r"\[([\d,]+)\]", types):
                sizes = sorted(map(int, shape.split(",")))
                is_gradient = sizes in ([FEATURES, classes // 2], [classes // 2], [1, classes // 2])
                assert math.prod(sizes) < classes // 2 or (
                    collective == "all-reduce" and is_gradient
                ), types


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
