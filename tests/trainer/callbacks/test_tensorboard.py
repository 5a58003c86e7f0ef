import io
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata as hparams_metadata

import trainer
from tests import support
from trainer.callbacks import events
from trainer.runs import checkpoint


def read_events():
    return EventAccumulator("run/tensorboard", {"histograms": 0}).Reload()


def test_tensorboard_reads_everything(photos):
    trainer.train(
        support.config(data=photos, steps=15, histogram_freq=1, eval_freq=1, cpu_replicas=2)
    )
    reader, lines = read_events(), support.lines("run/metrics.jsonl")
    for name in ("loss", "top1", "learning_rate", "images_per_second", "input_wait"):
        found = {event.step: event.value for event in reader.Scalars(f"train/{name}")}
        assert found == pytest.approx({line["step"]: line[name] for line in lines})
    assert [event.step for event in reader.Scalars("validation/top1")] == [8, 15]

    saved = checkpoint.Checkpoints(Path("run/checkpoints")).latest().arrays
    weights = {k.removeprefix("model/"): v for k, v in saved.items() if k.startswith("model/")}
    for name, array in weights.items():
        *earlier, last = reader.Histograms(f"weights/{name}")
        assert [event.step for event in (*earlier, last)] == [1, 8, 15]
        assert sum(last.histogram_value.bucket) == array.size
        assert (last.histogram_value.min, last.histogram_value.max) == (array.min(), array.max())
        if "moving" not in name:
            gradient = reader.Histograms(f"gradients/{name}")[-1].histogram_value
            norm = reader.Scalars(f"gradient_norm/{name.rpartition('/')[0]}")[-1].value
            assert gradient.num == array.size
            assert 0 < max(-gradient.min, gradient.max) <= norm * 1.001

    groups = {node.name.split("/")[1] for node in reader.Graph().node if node.op == "Conv2D"}
    assert groups == {"stem", "stage1_block1", "stage2_block1"}
    grid = Image.open(io.BytesIO(reader.Images("training_images")[0].encoded_image_string))
    assert grid.size == (4 * 18, 4 * 18)
    assert b"batch_size: 8" in reader.Tensors("recipe")[0].tensor_proto.string_val[0]


def test_curves_do_not_double_back_after_a_resume(photos):
    config = support.config(data=photos, checkpoint_steps=2)
    trainer.train(config)
    for name in ("result.json", "checkpoints/step-0000000006.npz"):
        Path("run", name).unlink()
    trainer.train(config)
    assert [event.step for event in read_events().Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]
    assert not read_events().Tags()["histograms"]


def test_histograms_count_as_numpy_does():
    values = np.random.default_rng(0).normal(size=5000).astype(np.float32)
    counts, edges = np.histogram(values, events.BINS)
    found = events.histogram(np.append(values, np.float32([np.inf, np.nan])))
    assert list(found.bucket) == pytest.approx(counts, abs=1)
    assert list(found.bucket_limit) == pytest.approx(edges[1:], abs=1e-5)
    assert sum(events.histogram(np.ones(9, np.float32)).bucket) == 9


def test_a_profile_holds_the_steps(photos):
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    trainer.train(support.config(data=photos, steps=18, profile=True))
    (trace,) = Path("run/tensorboard/plugins/profile").glob("*/*.xplane.pb")
    planes = XSpace.FromString(trace.read_bytes()).planes
    names = [
        p.event_metadata[e.metadata_id].name for p in planes for x in p.lines for e in x.events
    ]
    assert names.count("train") == 10 and any("Conv2D" in name for name in names)


def test_the_settings_and_the_precision_recall_curves_are_there(photos):
    result = trainer.train(support.config(data=photos, learning_rate=0.03, image_size="16x20"))
    reader = read_events()
    content = reader.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    values = hparams_metadata.parse_session_start_info_plugin_data(content).hparams
    assert (values["learning_rate"].number_value, values["image_size"].string_value) == (
        0.03,
        "16x20",
    )
    assert reader.Scalars("result/macro_f1")[0].value == pytest.approx(result["macro_f1"])
    for name in support.CLASSES:
        (event,) = reader.Tensors(f"pr_curves/{name}/pr_curves")
        right, wrong, *_, recall = tf.make_ndarray(event.tensor_proto)
        assert (right[0], wrong[0], recall[0], recall[-1]) == (7, 14, 1, 0)
