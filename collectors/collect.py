"""Collect transitions for a live SAC run. Any number may join, before the trainer starts or after."""

from mtsac import cli


def main() -> None:
    cli.use_one_thread()
    from collectors.options import connect_from_command_line

    client = connect_from_command_line("collect", __doc__)

    from collectors.chunks import Collector
    from collectors.worker import work_until_the_end

    work_until_the_end(client, Collector)


if __name__ == "__main__":
    cli.main(main)
