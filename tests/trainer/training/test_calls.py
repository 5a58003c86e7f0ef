"""Several steps in one call, the rate on the device, and the backward pass in stages."""

import dataclasses
import time

import numpy as np
import pytest
import tensorflow as tf

import trainer
from benchmarks import ours
from pipeline.loading import batches
from tests import support
from trainer.callbacks import input_wait
from trainer.config.networks import NETWORKS
from trainer.config.plan import Plan
from trainer.models.builder import build_model
from trainer.training import backward, pace, schedule


def test_steps_in_one_call_change_no_result_and_no_log(monkeypatch):
    def train(seconds):
        seen = []
        monkeypatch.setattr(pace, "CALL_SECONDS", seconds)
        support.after_each_step(monkeypatch, lambda run: seen.append(run.step))
        settings = {
            "steps": 50,
            "log_steps": 20,
            "eval_freq": 3,
            "checkpoint_steps": 33,
            "cpu_replicas": 2,
        }
        result = trainer.train(
            support.config(model_dir=f"in {seconds}", **settings), support.fashion(20)
        )
        logs = [
            [(x["step"], x["loss"]) for x in support.lines(f"in {seconds}/{name}.jsonl")]
            for name in ("metrics", "validation")
        ]
        return seen, (result["weights_sha256"], logs)

    (every, singly), (pauses, together) = train(0), train(1000)
    assert singly == together and every == list(range(1, 51))
    assert pauses == [1, 2, 3, 4, 5, 6, 20, 21, 33, 40, 41, 50]


@pytest.mark.parametrize("seed", range(5))
def test_the_next_end_of_an_epoch(seed):
    batch, examples, epochs = np.random.default_rng(seed).integers(1, 30, 3).tolist()
    plan = Plan(1000, batch, examples)
    ends = [step for step in range(1, 2000) if plan.completes(step, epochs)]
    assert all(plan.next_completing(n, epochs) == min(x for x in ends if x > n) for n in range(50))


@pytest.mark.parametrize("kind", ["cosine", "linear", "step", "constant"])
def test_the_device_works_out_the_rate_that_is_logged(kind):
    settings = support.resolved(schedule=kind, warmup=0.1).schedule
    done = np.array([0, 5, 10**8 - 1, 10**8, 5 * 10**8 - 1, 5 * 10**8, 10**9 - 1], float)
    compiled = tf.function(
        lambda x: schedule.learning_rate(settings, x, 10**9, tf.experimental.numpy),
        jit_compile=True,
    )
    assert compiled(done).numpy() == pytest.approx(schedule.learning_rate(settings, done, 10**9))


def test_resnet_34_sends_most_of_its_weights_early():
    stages = backward.cut(build_model(NETWORKS["resnet34"], 32, 3, 1000).chain)
    sizes = np.array([sum(part.count_params() for part in stage) for stage in stages])
    assert 4 <= len(stages) <= 8 and sizes[-1] < sizes.sum() / 50 and sizes.max() < sizes.sum() / 3


def gradients(in_stages, **settings):
    x, y = support.fashion(20)
    usual = {
        "model": support.DEEPER,
        "batch_size": 16,
        "cpu_replicas": 2,
        "mixup": 1,
        "stochastic_depth": 0.2,
    }
    run, batches = ours.assemble(support.config(**usual | settings), {"x_train": x, "y_train": y})
    run.step.backward.in_stages = in_stages
    run.step(batches)
    return run, batches, np.concatenate([x.ravel() for x in run.step.gradients().values()])


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({"xla": True}, 1e-4), ({"accumulation_steps": 2, "reduce_precision": "bfloat16"}, 0.01)],
)
def test_stages_and_short_sums_give_the_same_gradients(settings, tolerance):
    run, _, staged = gradients(True, **settings)
    *_, whole = gradients(False, accumulation_steps=settings.get("accumulation_steps", 1))
    assert len(run.step.backward.weights(False)) > 2
    assert np.linalg.norm(staged - whole) < tolerance * np.linalg.norm(whole)


def test_sums_in_float16_are_scaled_and_an_overflow_skips_the_update():
    run, batches, _ = gradients(True, reduce_precision="float16", model=support.TINY)
    before = run.step.weights["stem/conv/kernel"].numpy()
    run.step.updater.loss_scale.assign(2.0**30)
    run.step(batches)
    assert (run.step.weights["stem/conv/kernel"].numpy() == before).all()
    assert run.step.updater.loss_scale.numpy() == 2.0**29


def test_a_run_that_waits_for_its_input_says_so_once(monkeypatch, caplog):
    fill = batches.fill
    monkeypatch.setattr(input_wait, "SECONDS", 0.2)
    monkeypatch.setattr(batches, "fill", lambda *x: time.sleep(0.1) or fill(*x))
    trainer.train(support.config(steps=30), support.fashion(10))
    assert (
        caplog.text.count("Training waits for its images") == 1
        and "pipeline.prepare" in caplog.text
    )


def test_a_run_that_summed_in_float16_goes_on_in_float32(stop_at):
    data, config = support.fashion(10), support.config(cpu_replicas=2, learning_rate=0.01)
    stop_at(3, dataclasses.replace(config, reduce_precision="float16"), data)
    unbroken = trainer.train(dataclasses.replace(config, model_dir="unbroken"), data)
    assert trainer.train(config, data)["loss"] == pytest.approx(unbroken["loss"], rel=1e-2)
