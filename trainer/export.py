"""Writes a model that serves without this package: uint8 pixels in, probabilities out.

python -m trainer.export --weights=runs/default --format=saved_model --output=serving/resnet/1
python -m trainer.export --weights=runs/default --format=onnx --output=resnet.onnx
"""

import logging

from pipeline.runtime import command, schema
from trainer.inference.exporting import ExportSettings, export

log = logging.getLogger("trainer.export")


def main(given: schema.Values) -> None:
    written = export(schema.parse(ExportSettings, given))
    log.info("Wrote %s. Its class names and resize rule are in %s.", *written)


if __name__ == "__main__":
    command.run(main, __doc__, [ExportSettings])
