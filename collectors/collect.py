"""Collect transitions for a live SAC run. Any number may join, before the trainer starts or after."""

from mtsac import cli


def main() -> None:
    cli.use_one_thread()
    from collectors import options

    arguments = options.parse("collect", __doc__)
    client = options.connect(arguments, "collect")

    from collectors.chunks import Collector
    from collectors.worker import work_until_the_end

    work_until_the_end(client, Collector, arguments.nice)


if __name__ == "__main__":
    cli.main(main)
