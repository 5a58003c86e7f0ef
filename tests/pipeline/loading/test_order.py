import itertools

import numpy as np
import pytest

from pipeline.index.dataset import ROW, FileSplit
from pipeline.loading import blocks
from pipeline.loading.loader import Share
from pipeline.loading.order import SHUFFLES, Order
from pipeline.loading.settings import Sampling
from pipeline.runtime import randomness


def order_of(size, batch_size, shuffle="global", length=2**18, **settings):
    rows = np.zeros(size, ROW)
    rows["length"], rows["offset"] = length, np.arange(size) * length
    split = FileSplit("", None, rows, np.zeros(size, int))
    return Order(split, Sampling(batch_size=batch_size, shuffle=shuffle, **settings))


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("size", [1, 2, 7, 256, 1001])
def test_each_epoch_visits_every_example_once(size, shuffle, monkeypatch):
    monkeypatch.setattr(blocks, "STRETCHES", 16)
    for batch_size in (1, 6, 64):
        epochs = order_of(size, batch_size, shuffle).examples(np.arange(4 * size)).reshape(4, size)
        assert (np.sort(epochs) == np.arange(size)).all()


@pytest.mark.parametrize("workers", [2, 3, 5, 12, 120])
def test_with_blocks_any_number_of_workers_divide_the_data(workers):
    size, batch_size = 60_011, 120
    shown = order_of(size, batch_size, "blocks").examples(np.arange(5000 * batch_size))
    by_worker = shown.reshape(-1, workers, batch_size // workers).swapaxes(0, 1)
    assert max(len(np.unique(own)) for own in by_worker) < 1.03 * size / workers


def test_blocks_mix_shards_that_are_sorted_by_class_as_a_global_shuffle_does():
    size, found = 400_000, {}
    for shuffle in SHUFFLES:
        labels = order_of(size, 256, shuffle, 29_000).examples(np.arange(2 * size)) // 1000
        batches = labels[: 3000 * 256].reshape(-1, 256)
        classes = np.mean([len(set(batch)) for batch in batches.tolist()])
        uneven = np.mean([np.bincount(x, minlength=400).std() for x in batches.reshape(60, -1)])
        found[shuffle] = classes, uneven
    assert found["blocks"][0] > 0.99 * found["global"][0]
    assert found["blocks"][1] < 1.1 * found["global"][1]


def test_the_order_of_blocks_is_that_by_which_stored_runs_resume():
    shown = order_of(50_000, 8, "blocks", seed=1).examples(np.arange(49_997, 50_003))
    assert shown.tolist() == [18655, 32268, 31591, 23606, 16053, 40822]


def test_repeats_cover_every_example_and_never_pair_copies():
    for batch_size, repeats in itertools.product((2, 6, 8, 64), (2, 3, 5)):
        shown = order_of(10**4, batch_size, repeats=repeats).examples(np.arange(50 * batch_size))
        counts = np.unique(shown, return_counts=True)[1]
        assert counts.max() <= repeats and np.ptp(counts) <= 1
        assert set(shown) == set(randomness.permutation(0, 0, 10**4)[: len(counts)])
        assert (shown[::2] != shown[1::2]).all()


def test_epochs_and_seeds_are_unrelated():
    orders = [randomness.permutation(seed, epoch, 5000) for seed in (0, 1) for epoch in (0, 1)]
    correlations = np.corrcoef([np.arange(5000), *orders]) - np.eye(5)
    assert np.abs(correlations).max() < 0.05


def test_the_hash_is_splitmix64():
    # The first output of the published generator for the state 0. Checkpoints rely on it.
    assert randomness._mix(np.zeros(1, np.uint64))[0] == 0xE220A8397B1DCDAF


def test_random_numbers_depend_on_the_sample_alone():
    every = randomness.uniform(5, randomness.Purpose.CROP, np.arange(20_000), 3)
    some = np.array([19_999, 4, 4, 77])
    assert (randomness.uniform(5, randomness.Purpose.CROP, some, 3) == every[some]).all()
    assert np.histogram(every, 10, (0, 1))[0] == pytest.approx([6000] * 10, rel=0.05)
    flips = randomness.uniform(5, randomness.Purpose.FLIP, np.arange(20_000))
    assert np.abs(np.corrcoef([*every.T, flips[:, 0]]) - np.eye(4)).max() < 0.03


@pytest.mark.parametrize("seed", range(20))
def test_workers_and_their_replicas_slice_a_batch_in_order(seed):
    size, local, workers, rounds, first = np.random.default_rng(seed).integers(1, 6, 5)
    start, stop = (n * size * local * workers for n in (first, first + rounds))
    shares = [Share(size, local, worker, workers) for worker in range(workers)]
    parts = [list(map(share.samples, range(start, stop, share.round))) for share in shares]
    in_replica_order = np.reshape(parts, (workers, rounds, local, size)).swapaxes(0, 1)
    assert in_replica_order.ravel().tolist() == list(range(start, stop))
