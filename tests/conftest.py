import os
import signal
import uuid

import pytest

import trainer
from pipeline.errors import Stopped
from pipeline.runtime import command, machine
from pipeline.storage import gcs
from tests import bucket as servers
from tests import support

# Published weights stay cached between tests, whose other caches are private.
os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
os.environ.setdefault("GPUS_TO_TEST", os.environ.get("CUDA_VISIBLE_DEVICES", ""))  # For tests/gpu.
os.environ |= {
    "CUDA_VISIBLE_DEVICES": "-1",
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
}
machine.import_tensorflow()
command.show_messages()
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Or under nohup our commands would ignore it.

import tensorflow as tf  # noqa: E402

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)
tf.config.list_logical_devices()  # Fixes the four for every test.


@pytest.fixture(autouse=True)
def private_folders(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path_factory.mktemp("work"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Class folders of colour JPEGs: 3 classes, with 20 training and 7 validation images each."""
    root = tmp_path_factory.mktemp("photos")
    support.write_folders(root / "train", support.examples(20))
    support.write_folders(root / "val", support.examples(7, "test"))
    return root


@pytest.fixture(scope="session")
def trained_run(photos, tmp_path_factory):
    """A finished run of the tiny network on `photos`, which gets most of them right."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    settings = {"steps": 40, "learning_rate": 0.05, "min_crop_area": 0.6, "log_steps": 40}
    trainer.train(support.config(data=photos, model_dir=folder, **settings))
    return folder


@pytest.fixture
def stop_at(monkeypatch):
    """Trains until a real SIGTERM arrives at the given step."""

    def train(step, config, *data):
        def send(run):
            if run.step == step:
                os.kill(os.getpid(), signal.SIGTERM)

        with monkeypatch.context() as patch, pytest.raises(Stopped, match=f"at step {step}"):
            support.after_each_step(patch, send)
            trainer.train(config, *data)

    return train


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(gcs, "WRITE_SECONDS", 0)
    with servers.serve() as proxy:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", proxy.address)
        proxy.url = "gs://bucket"
        yield proxy


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    if not servers.WEED.exists():
        pytest.skip("needs SeaweedFS: make servers")
    with servers.serve_s3(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def s3(s3_port, monkeypatch):
    with servers.proxy_for(s3_port) as proxy:
        for name, value in (servers.S3_KEYS | {"AWS_ENDPOINT_URL": proxy.address}).items():
            monkeypatch.setenv(name, value)
        proxy.url = f"s3://bucket/{uuid.uuid4().hex}"
        yield proxy


@pytest.fixture(params=["bucket", "s3"])
def any_bucket(request):
    return request.getfixturevalue(request.param)
