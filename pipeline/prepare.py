"""Writes data as resized, shuffled TFRecord shards, which train faster and which TFDS can load.

  python -m pipeline.prepare --data=/imagenet --output=gs://bucket/imagenet

After an interruption, the same command goes on.
"""

from typing import Any

from pipeline import command, schema, shards


def main(given: dict[str, Any]) -> None:
    shards.prepare(schema.parse(shards.PrepareSettings, given))


if __name__ == "__main__":
    command.run(main, __doc__, command.define_flags(shards.PrepareSettings))
