import csv
import io
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

import trainer
from pipeline.errors import InputError
from pipeline.images.settings import Preprocessing
from pipeline.sources import datasets
from pipeline.sources.settings import DataSettings
from pipeline.storage import store
from tests import support
from tests.support import predictions, scores
from trainer import evaluate, predict
from trainer.config.networks import NETWORKS, Network, Stage
from trainer.inference import folding
from trainer.models.blocks import Chain, Model, by_name
from trainer.models.builder import build_model
from trainer.models.layers import Conv
from trainer.tasks.regression import Regression
from trainer.weights import transfer
from trainer.weights.trained import TrainedModel


def table(path):
    return list(csv.DictReader(io.StringIO(Path(path).read_text("utf-8-sig"))))


def test_evaluate_gives_the_runs_own_result(trained_run, photos):
    done = support.command(
        "trainer.evaluate", f"--weights={trained_run}", f"--data={photos}", "--json"
    )
    found, result = json.loads(done.stdout), json.loads((trained_run / "result.json").read_text())
    assert done.stderr.startswith("Data: ") and len(done.stderr.splitlines()) == 3  # The reading.
    assert set(found) == {
        *("examples", "loss", "top1", "top5", "skipped"),
        *("balanced_accuracy", "macro_f1", "worst_class", "worst_recall"),
    }
    assert found.pop("worst_class") == result["worst_class"]
    assert found == {key: pytest.approx(result[key], rel=1e-4) for key in found}


def test_the_report_agrees_with_predict(trained_run, photos):
    shutil.copytree(photos / "val", "data")
    shutil.rmtree("data/Bag")  # A subset, whose own numbering is not the model's.
    for file in sorted(Path("data/Trouser").iterdir())[:3]:
        file.rename(f"data/Sneaker/={file.name}")
    lines = support.printed(
        evaluate, weights=trained_run, data="data", output="report", batch_size=4
    )
    guesses = {line["file"]: line["top"][0] for line in predictions("data", weights=trained_run)}
    pairs = [(Path(file).parent.name, guess["label"]) for file, guess in guesses.items()]
    assert f"top-1 {np.mean([a == b for a, b in pairs]):.2%}" in lines
    cells = {
        (row["class"], row["guess"]): int(row["examples"]) for row in table("report/confusion.csv")
    }
    assert cells == {pair: pairs.count(pair) for pair in pairs}
    by_class = {
        row["class"]: (row["examples"], row["right"])
        for row in table("report/accuracy_by_class.csv")
    }
    assert by_class["Sneaker"] == ("10", str(pairs.count(("Sneaker", "Sneaker"))))
    mistakes = table("report/mistakes.csv")
    sureness = [float(row["probability"]) for row in mistakes]
    assert len(mistakes) == sum(a != b for a, b in pairs) > 1 and sureness == sorted(sureness)[::-1]
    expected = [guesses[f"data/{row['file']}"]["probability"] for row in mistakes]
    assert sureness == pytest.approx(expected, abs=1e-4)
    assert all(np.ptp(Image.open(f"report/{name}.png")) for name in ("confusion", "mistakes"))


def test_a_report_replaces_only_its_own_files(trained_run, photos):
    flags = {"weights": trained_run, "data": photos, "output": "report"}
    mine = support.write(Path("report/mistakes.csv"), b"My own notes.")
    with pytest.raises(InputError, match=r"mistakes\.csv exists"):
        scores(**flags)
    assert support.snapshot("report") == {mine: b"My own notes."}
    mine.rename("report/notes.csv")
    assert scores(**flags) == scores(**flags)
    mine.write_text(mine.read_text() + "checked by me\n")
    with pytest.raises(InputError, match=r"mistakes\.csv exists"):
        scores(**flags)


@pytest.mark.parametrize("output", ["data/report", "data/inner/report", "data/inner/Bag", "data"])
def test_a_report_inside_the_data_changes_no_class_and_no_image(trained_run, photos, output):
    shutil.copytree(photos / "val", "data/inner")
    before = datasets.read(DataSettings(data="data")).fingerprint()
    scores(weights=trained_run, data="data", output=output)
    assert datasets.read(DataSettings(data="data")).fingerprint() == before


def test_one_class_alone_can_be_scored(trained_run, photos):
    shutil.copytree(photos / "val/Trouser", "data/Trouser")
    labels = [line["top"][0]["label"] for line in predictions("data", weights=trained_run)]
    assert scores(weights=trained_run, data="data")["top1"] == labels.count("Trouser") / 7 > 0.5


def test_an_unknown_class_is_named(trained_run, photos):
    shutil.copytree(photos / "val", "data")
    os.rename("data/Bag", "data/Hat")
    with pytest.raises(InputError, match="class 'Hat', which is not among the model's 3"):
        scores(weights=trained_run, data="data")


def test_flip_averaging_and_another_size(trained_run, photos):
    image = Image.open(next((photos / "val/Sneaker").iterdir())).resize((40, 40))
    image.save("a.png")
    ImageOps.mirror(image).save("b.png")

    def both(**flags):
        found = predictions("a.png", "b.png", weights=trained_run, center_crop=1, **flags)
        return [line["top"][0]["probability"] for line in found]

    (first, second), averaged, larger = both(), both(flip_average=True), both(image_size=24)
    assert abs(first - second) > 1e-3 and abs(first - larger[0]) > 1e-3
    assert averaged[0] == pytest.approx(averaged[1], abs=1e-5)


def test_bad_files_are_named_and_the_rest_go_on(trained_run):
    jpeg = support.examples(1)[0][2]
    odd = os.fsdecode(b"in/deep/caf\xe9\n")
    for name, data in {
        "=1+1.jpg": jpeg,
        odd: jpeg,
        "in/cut.jpg": jpeg[:500],
        "in/a.txt": b"a",
    }.items():
        support.write(Path(name), data)
    done = support.command(
        "trainer.predict",
        "=1+1.jpg",
        "gone.jpg",
        "in",
        f"--weights={trained_run}",
        "--csv",
        "--top=2",
    )
    assert done.returncode == 0
    assert done.stderr.splitlines() == [
        "Skipping gone.jpg: it does not exist.",
        "Skipping in/cut.jpg: the file is cut short.",
    ]
    header, first, second = csv.reader(io.StringIO(done.stdout))
    assert header == "file index label probability index_2 label_2 probability_2".split()
    assert (first[0], second[0], first[1:]) == ("'=1+1.jpg", "in/deep/caf\\udce9\n", second[1:])
    shown = support.printed(predict, odd, weights=trained_run, top=1)
    assert shown.split() == [f"{float(first[3]):.1%}", first[2], "in/deep/caf\\udce9\\n"]
    with pytest.raises(InputError, match="None of the images"):
        predictions("in/cut.jpg", weights=trained_run)


def test_a_run_ends_with_its_report_in_tensorboard():
    x, y = support.fashion(10)
    names = np.array(["![a](b)", "<b>x</b>\n# y", "|`$\\z$"])
    trainer.train(
        support.config(cpu_replicas=2, task="classification"), (x, names[y]), (x, names[y])
    )
    events = EventAccumulator("run/tensorboard").Reload()
    assert [events.Images(name)[0].step for name in ("confusion", "mistakes")] == [6, 6]
    page = markdown_to_safe_html(events.Tensors("accuracy_by_class")[0].tensor_proto.string_val[0])
    assert page.count("<") == 4 and "![a](b)" in page and "&lt;b&gt;x&lt;/b&gt;\\n# y" in page


def test_regression_is_scored_and_predicted_in_its_own_units():
    x, y = support.fashion(10)
    np.savez("d.npz", x_train=x, y_train=y * 100 + 1000.5)
    result = trainer.train(support.config(data="d.npz", image_size=28))
    found = scores(weights="run", data="d.npz", holdout=0.1)
    assert found == {key: pytest.approx(result[key], rel=1e-3) for key in found} and found["mae"]
    Image.fromarray(x[0]).save("a.png")
    assert 800 < predictions("a.png", weights="run")[0]["values"][0] < 1400


@pytest.mark.parametrize(
    "network",
    [
        replace(support.TINY, block="bottleneck", shortcut="project_all"),
        Network(stages=(Stage(1, 65, 1), Stage(2, 80, 2), Stage(1, 80, 2)), shortcut="pad"),
        replace(support.TINY, shortcut="none", kernel=1),
        replace(NETWORKS["resnet_regressor"], stages=(Stage(1, 4, 2),)),
        replace(NETWORKS["resnet_mnist"], stages=(Stage(1, 4, 2),)),
        Network(stages=(Stage(2, 4, 1), Stage(1, 4, 2)), block="bottleneck", shortcut="concat"),
    ],
)
def test_folding_changes_no_output(network):
    random = np.random.default_rng(0)
    arrays = {
        name: w.numpy() if len(w.shape) > 1 else random.uniform(0.2, 1, w.shape)
        for name, w in by_name(build_model(network, 15, 3, 2).weights).items()
    }
    view = Preprocessing(
        image_size=15,
        channels=3,
        center_crop=0,
        mean=(120.0, 100.0, 90.0),
        std=(50.0, 60.0, 70.0),
        interpolation="bilinear",
    )
    trained = TrainedModel(network, view, 255.0, Regression((10.0, 20.0), (2.0, 3.0)), arrays)
    pixels = random.integers(0, 256, (3, 15, 15, 3), np.uint8)
    expected = transfer.rebuild(trained)((pixels - np.array(view.mean)) / view.std).numpy()
    # As graphs, in which TensorFlow fuses the layers.
    assert tf.function(folding.forward(trained))(pixels).numpy() == pytest.approx(
        expected, abs=1e-4
    )
    rough = tf.function(folding.forward(trained, precision="bfloat16"))(pixels).numpy()
    assert rough.dtype == np.float32
    assert 0 < np.abs(rough - expected).max() < 0.05 * np.abs(expected).max()
    served = tf.function(folding.stock_model(trained))(pixels).numpy()
    assert served == pytest.approx(expected * [2, 3] + [10, 20], abs=1e-3)


def test_a_layer_that_folding_does_not_know_keeps_its_weights():
    conv, extra = Conv(4, 3, initializer="he_normal", name="conv"), keras.layers.PReLU()
    model = Model([Chain([conv, extra], "block")], name="model")
    x = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32)
    without = model(x).numpy()
    extra.set_weights([np.full(extra.alpha.shape, -3.0)])
    untouched = replace(support.resolved().preprocessing, mean=(0.0,), std=(1.0,))
    expected, symbolic = model(x).numpy(), keras.Input((8, 8, 3))
    stock = keras.Model(symbolic, folding.StockFolding().run(model, symbolic, untouched))
    for found in (stock(x), folding.Folding().run(model, tf.constant(x), untouched)):
        assert found.numpy() == pytest.approx(expected, abs=1e-5)
    assert np.abs(expected - without).max() > 0.01


def test_images_and_reports_may_be_in_a_bucket(trained_run, photos, bucket):
    support.upload(photos / "val", "gs://bucket/val")
    remote, local = (
        predictions(p, weights=trained_run) for p in ("gs://bucket/val", photos / "val")
    )
    assert [line["top"] for line in remote] == [line["top"] for line in local]
    assert remote[0]["file"] == "gs://bucket/val/Bag/test_0000.jpg"

    scores(weights=trained_run, data="gs://bucket/val", output="gs://bucket/report")
    scores(weights=trained_run, data=photos, output="report")
    sizes = {path.name: path.stat().st_size for path in Path("report").iterdir()}
    uploaded = {
        found.name: found.size for found in store.open_store("gs://bucket/report").objects()
    }
    assert uploaded.keys() == sizes.keys() and uploaded["confusion.csv"] == sizes["confusion.csv"]
