"""Whole runs on data in a bucket."""

import json
import shutil
from pathlib import Path

import pytest

import trainer
from pipeline.sources import prepared
from pipeline.storage import store
from tests import bucket as servers
from tests import layouts, support, workers
from trainer import export


def test_every_command_works_in_a_bucket_and_trains_as_from_a_disk(any_bucket, photos, stop_at):
    top = any_bucket.url
    support.upload(photos, f"{top}/photos")
    for data, output in ((f"{top}/photos", f"{top}/data"), (str(photos), "data")):
        prepared.prepare(prepared.PrepareSettings(data=data, output=output))
    settings = {"data": f"{top}/data", "model_dir": f"{top}/run", "steps": 12}
    stop_at(5, support.config(**settings, shuffle="blocks", cache_dir="first"))
    result = trainer.train(support.config(**settings, cache_limit="100MB"))
    local = trainer.train(support.config(data="data", steps=12, shuffle="blocks"))
    assert result["weights_sha256"] == local["weights_sha256"]
    weights = {"weights": f"{top}/run"}
    for _ in range(2):
        scores = support.scores(data=f"{top}/data", output=f"{top}/report", **weights)
    assert scores["loss"] == pytest.approx(result["loss"], rel=1e-4)
    assert len(support.predictions(f"{top}/photos/val", **weights)) == 21
    support.printed(export, output=f"{top}/model.keras", **weights)
    assert {"model.keras", "model.keras.json"} <= store.open_store(top).names()


def test_workers_share_one_scan_and_a_new_node_does_not_repeat_it(bucket, tmp_path):
    layouts.webdataset(tmp_path, layouts.splits(20, 4))
    support.upload(tmp_path)
    with servers.proxy_for(bucket.ports[0]) as first, servers.proxy_for(bucket.ports[0]) as second:
        variables = [
            {
                "STORAGE_EMULATOR_HOST": own.address,
                "XDG_CACHE_HOME": str(Path(f"cache{n}").absolute()),
            }
            for n, own in enumerate((first, second))
        ]

        def scanned(own):
            """The shards that came in one piece, which only a scan asks for."""
            sizes = {(path.name, path.stat().st_size) for path in tmp_path.glob("*.tar")}
            downloads, own.downloads = own.downloads, []
            return [x for x, size in sizes for path, n in downloads if x in path and n == size]

        run = {"shuffle": "blocks", "variables": variables}
        workers.finish(workers.start("gs://bucket/data", **run), 0)
        shares = [scanned(first), scanned(second)]
        assert all(shares)
        assert sorted(shares[0] + shares[1]) == sorted(x.name for x in tmp_path.glob("*.tar"))
        streamed = workers.result()
        Path("node0/run/result.json").unlink()
        for path in ("cache0", "cache1", "node0/run/checkpoints"):
            shutil.rmtree(path)
        # This time the second worker has the data on its disk.
        local = {1: [f"--data={tmp_path}"]}
        workers.finish(workers.start("gs://bucket/data", extra=local, **run), 0)
        assert not scanned(first) and workers.result() == streamed
    assert json.loads(Path("node0/run/run.json").read_text())["settings"]["shuffle"] == "blocks"
