import numpy as np
import pytest

from pipeline.loading import order
from pipeline.loading.loader import Share
from pipeline.runtime import randomness


@pytest.mark.parametrize("size", [1, 2, 7, 256, 1001])
def test_each_epoch_visits_every_example_once(size):
    epochs = order.examples(3, np.arange(4 * size), size).reshape(4, size)
    assert (np.sort(epochs) == np.arange(size)).all()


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
