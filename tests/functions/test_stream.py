"""The random stream is released API: a seed gives these draws, everywhere and for good."""

import math
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nanproof as nf
from frameworks import FRAMEWORKS, normal

ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)


def threefry(key, counter):
    """Threefry-2x32-20 on Python integers, sharing nothing with the library."""
    keys = (*key, key[0] ^ key[1] ^ 0x1BD11BDA)
    a, b = ((x + k) % 2**32 for x, k in zip(counter, key, strict=True))
    for step in range(20):
        a, turn = (a + b) % 2**32, ROTATIONS[step % 8]
        b = (b << turn | b >> 32 - turn) % 2**32 ^ a
        if step % 4 == 3:
            n = step // 4 + 1
            a, b = (a + keys[n % 3]) % 2**32, (b + keys[(n + 1) % 3] + n) % 2**32
    return a, b


def documented_draw(weights, seed, row, draw, step=0):
    """The algorithm of docs/sampling.md, with replacement."""
    levels = max(1, math.ceil(math.log(len(weights), 16)))
    start = 0
    for level in reversed(range(levels)):
        word = threefry((step, seed), (row, 4 * draw + level // 2))[level % 2]
        size = 16**level
        sums = np.cumsum([weights[start + n * size :][:size].sum() for n in range(16)])
        start += size * int(np.argmax(sums > ((word >> 9) + 0.5) / 2**23 * sums[-1]))
    return start


def documented_order(logits, seed, row):
    """The algorithm of docs/sampling.md, without replacement."""
    high, low = np.array([threefry((0, seed), (row, n)) for n in range(len(logits))]).T >> 9
    uniform = (high + (low + 0.5) / 2**23) / 2**23
    return np.argsort(np.log(-np.log1p(-uniform)) - logits)


def test_the_reference_gives_the_published_answers():
    """From Random123's known-answer tests."""
    assert threefry((0, 0), (0, 0)) == (0x6B200159, 0x99BA4EFE)
    assert threefry((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3)) == (0xC4923A9C, 0x483DF7A0)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(("seed", "classes"), [(0, 5), (42, 17), (2**31 - 1, 700)])
def test_draws_are_those_of_the_documented_algorithms(fw, seed, classes):
    x = normal(2, 3, classes)
    rows = list(enumerate(x.reshape(6, classes).astype(float)))
    draws = nf.sample(fw.array(x), seed=seed, num_samples=4)
    expected = [[documented_draw(np.exp(r), seed, n, d) for d in range(4)] for n, r in rows]
    assert fw.numpy(draws).reshape(6, 4).tolist() == expected
    draws = nf.sample(fw.array(x), seed=seed, num_samples=4, replacement=False)
    assert_array_equal(
        fw.numpy(draws).reshape(6, 4), [documented_order(r, seed, n)[:4] for n, r in rows]
    )


@pytest.mark.usefixtures("route")
def test_the_step_is_the_first_word_and_a_row_with_its_own_seed_is_row_0(fw):
    p, seeds, steps = abs(normal(3, 40)), [[4], [4], [9]], [[0], [1], [2**31 - 1]]
    draws = nf.sample_probs(fw.array(p), seed=fw.array(seeds), step=steps, num_samples=6)
    rows = zip(p.astype(float), seeds, steps, strict=True)
    expected = [
        [documented_draw(w, *seed, 0, d, *step) for d in range(6)] for w, seed, step in rows
    ]
    assert fw.numpy(draws).tolist() == expected
    draws = nf.sample_probs(fw.array(p), seed=4, step=5)
    assert fw.numpy(draws).tolist() == [documented_draw(p[n], 4, n, 0, 5) for n in range(3)]


@pytest.mark.parametrize("fw", ["jax", "tensorflow"], indirect=True)
def test_a_key_of_two_words_wraps_around_with_the_step(fw):
    p = abs(normal(20, 9))
    key = fw.array([2**32 - 1, 7], "uint32") if fw.name == "jax" else fw.array([-1, 7], "int32")
    for seed in [key] if fw.name == "jax" else [key, (-1, 7), [key[0], 7]]:
        draws = nf.sample_probs(fw.array(p), seed=seed, step=3)
        assert fw.numpy(draws).tolist() == [documented_draw(p[n], 7, n, 0, 2) for n in range(20)]


def test_jax_keys_may_differ_by_row():
    jax, x = pytest.importorskip("jax"), normal(3, 50)
    for kind in ("threefry2x32", "rbg"):
        keys = jax.random.split(jax.random.key(1, impl=kind), (3, 1))
        alone = [
            nf.sample(row, seed=key[0], num_samples=9) for row, key in zip(x, keys, strict=True)
        ]
        assert_array_equal(nf.sample(x, seed=keys, num_samples=9), alone)


@pytest.mark.parametrize("fw", ["numpy", "torch", "tensorflow"], indirect=True)
def test_a_generator_is_a_seed_that_moves_on(fw):
    make = {
        "numpy": lambda: np.random.default_rng(0),
        "torch": lambda: fw.module.Generator().manual_seed(0),
        "tensorflow": lambda: fw.module.random.Generator.from_seed(0),
    }[fw.name]
    x = fw.array(normal(50, 9))
    runs = [
        [fw.numpy(nf.sample(x, seed=generator, step=1)).tolist() for _ in range(2)]
        for generator in (make(), make())
    ]
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]
    with pytest.raises(TypeError, match=f"{fw.name} generator, but the arrays are jax"):
        nf.sample(FRAMEWORKS["jax"]().array([0.0]), seed=make())


@pytest.mark.parametrize("replacement", [True, False])
def test_compiled_code_takes_a_traced_seed(ad, replacement):
    x = normal(4, 40)
    x[1] = -np.inf
    options = {"num_samples": 3, "replacement": replacement, "top_p": 0.9, "temperature": 0.8}
    compiled = ad.compile(lambda x, seed: nf.sample(x, seed=seed, **options))
    for seed in (1, 2):
        expected = nf.sample(x, seed=seed, on_invalid=-1, **options)
        assert_array_equal(ad.numpy(compiled(ad.array(x), ad.array(seed))), expected)


@pytest.mark.parametrize("ad", ["torch", "jax"], indirect=True)
def test_the_same_seed_is_the_same_noise_under_vmap(ad):
    x = normal(3, 8, 20)
    mapped = ad.module.vmap(lambda rows: nf.sample(rows, seed=9))(ad.array(x))
    assert_array_equal(ad.numpy(mapped), [nf.sample(rows, seed=9) for rows in x])


def test_neighbouring_seeds_rows_and_draws_are_independent():
    stats = pytest.importorskip("scipy.stats")
    draws = np.array([nf.sample(np.zeros((40, 8)), seed=s, num_samples=40) for s in range(40)])
    for axis in range(3):
        lined_up = np.moveaxis(draws, axis, 0)
        pairs = 8 * lined_up[::2] + lined_up[1::2]
        assert stats.chisquare(np.bincount(pairs.ravel())).pvalue > 1e-4
    shifted = 8 * draws[:-1, 1:] + draws[1:, :-1]  # seed + 1 is not row + 1
    assert stats.chisquare(np.bincount(shifted[::2].ravel())).pvalue > 1e-4


def test_a_jax_key_is_a_seed_and_none_is_not():
    jax = pytest.importorskip("jax")
    x = normal(50, 9)
    for key in (jax.random.key(7), jax.random.PRNGKey(7)):
        assert_array_equal(nf.sample(jax.numpy.asarray(x), seed=key), nf.sample(x, seed=7))
    with pytest.raises(ValueError, match="JAX has no global generator"):
        nf.sample(jax.numpy.asarray(x))


@pytest.mark.parametrize("fw", ["numpy", "torch", "tensorflow"], indirect=True)
def test_no_seed_means_the_frameworks_generator(fw):
    module = fw.module if fw.name == "torch" else fw.module.random
    reseed = getattr(module, {"numpy": "seed", "torch": "manual_seed"}.get(fw.name, "set_seed"))
    runs = []
    for _ in range(2):
        reseed(0)
        runs.append([fw.numpy(nf.sample(fw.array(normal(50, 9)))).tolist() for _ in range(2)])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


@pytest.mark.usefixtures("route")
def test_many_draws_do_not_take_draws_times_classes_memory():
    x = normal(100_000)
    nf.sample(x[:20], seed=0)
    tracemalloc.start()
    nf.sample(x, seed=0, num_samples=10_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 * 10_000 / 20
