"""Writes data as resized, shuffled TFRecord shards, which train faster and which TFDS can load.

  python -m pipeline.prepare --data=/imagenet --output=gs://bucket/imagenet

After an interruption, the same command goes on.
"""

from pipeline.runtime import command, schema
from pipeline.sources import prepared


def main(given: schema.Values) -> None:
    prepared.prepare(schema.parse(prepared.PrepareSettings, given))


if __name__ == "__main__":
    command.run(main, __doc__, [prepared.PrepareSettings])
