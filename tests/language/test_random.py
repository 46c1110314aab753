"""Random numbers."""

import numpy as np
import pytest

import smalti
import smalti.language as T
from snippets import refused, run

WORD = 2**32


def philox(key, counter):
    """Four numbers, from Python's integers."""
    words = [counter // WORD**i % WORD for i in range(4)]
    keys = [key % WORD, key // WORD]
    for _ in range(10):
        a, b = divmod(words[0] * 0xD2511F53, WORD), divmod(words[2] * 0xCD9E8D57, WORD)
        words = [b[0] ^ words[1] ^ keys[0], b[1], a[0] ^ words[3] ^ keys[1], a[1]]
        keys = [(keys[0] + 0x9E3779B9) % WORD, (keys[1] + 0xBB67AE85) % WORD]
    return words


def number(seed, sequence, position):
    return philox(seed, sequence * WORD**2 + position // 4)[position % 4]


def test_the_oracle_gives_the_published_numbers_for_zeros():
    assert philox(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_each_thread_follows_its_own_stream(target):
    seed, drawn = 2**40 + 5, np.zeros((2, 32, 7), np.uint32)

    @T.prim_func
    def main(X: T.Tensor(drawn.shape, T.uint32)):
        with T.Kernel(2, threads=32) as block:
            thread = T.get_thread_binding()
            T.rng_init(seed, off=thread % 5)
            X[block, thread, 0] = T.rng_rand()
            for i in range(1, 7):
                X[block, thread, i] = T.rng_rand()

    target.run(main, drawn)
    expected = [[number(seed, t, t % 32 % 5 + i) for i in range(7)] for t in range(64)]
    assert drawn.reshape(64, 7).tolist() == expected


def test_a_parallel_loop_is_dealt_to_the_streams_by_its_indices(target):
    drawn = np.zeros((2, 3, 32), np.uint32)

    @run(drawn, on=target, threads=32)
    def _(X):
        T.rng_init(9, T.get_thread_binding() + 100)
        for turn in range(2):
            for i, j in T.Parallel(3, 32):
                X[turn, i, j] = T.rng_rand()

    assert drawn.reshape(6, 32).tolist() == [
        [number(9, 100 + j, i) for j in range(32)] for i in range(6)
    ]


def test_four_neighbours_of_a_long_loop_take_four_numbers_of_one_stream(target):
    drawn = np.zeros((2, 300), np.uint32)

    @run(drawn, on=target, threads=32)
    def _(X):
        T.rng_init(9, off=6)
        for turn in range(2):
            for p in T.Parallel(300):
                X[turn, p] = T.rng_rand()
            T.rng_init(11)

    assert drawn.tolist() == [
        [number(seed, p // 4 % 32, start + p // 128 * 4 + p % 4) for p in range(300)]
        for seed, start in [(9, 8), (11, 0)]
    ]


def test_an_iteration_may_have_a_stream_of_its_own(target):
    drawn = np.zeros((50, 2), np.uint32)

    @run(drawn, on=target, threads=32)
    def _(X):
        for i in T.Parallel(50):
            T.rng_init(3, i, 3)
            for j in range(2):
                X[i, j] = T.rng_rand()

    assert drawn.tolist() == [[number(3, i, 3 + j) for j in range(2)] for i in range(50)]


def test_no_two_draws_share_a_number():
    drawn = np.zeros((13, 40), np.uint32)

    @run(drawn, threads=40)
    def _(X):
        T.rng_init(1)
        X[0, T.get_thread_binding()] = T.rng_rand()
        for turn in range(2):
            for i in T.Parallel(40):
                X[1 + 6 * turn, i] = T.rng_rand()
                for j in range(2, 7):
                    X[j + 6 * turn, i] = T.rng_rand()

    assert len(np.unique(drawn)) == drawn.size


@pytest.mark.parametrize("bits", [32, 64])
def test_floats_have_their_distributions(bits):
    uniform, normal = (np.zeros(2048, f"float{bits}") for _ in range(2))

    @run(uniform, normal)
    def _(Uniform, Normal):
        T.rng_init(7)
        for i in T.Parallel(2048):
            Uniform[i] = T.rng_rand_float(bits)
            Normal[i] = T.rng_rand_float(bits, "normal")

    assert uniform.min() > 0 and uniform.max() <= 1
    assert np.allclose(np.quantile(uniform, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.04)
    assert np.allclose(np.quantile(normal, [0.159, 0.5, 0.977]), [-1, 0, 2], atol=0.15)


def test_a_draw_needs_a_stream_and_a_countable_loop():
    with refused("before T.rng_init"):

        @run()
        def _():
            T.rng_rand()  # <-

    with refused("a loop of varying length"):

        @run()
        def _():
            T.rng_init(0)
            for i in T.Parallel(4):
                for _ in range(i):
                    T.rng_rand()  # <-


def test_another_generator_is_not_replaced_in_silence():
    with pytest.warns(smalti.CompileWarning, match="come from Philox"):

        @run()
        def _():
            T.rng_init(0, generator="curandStateXORWOW_t")
