"""Collect transitions for a live SAC run. Any number may join, before the trainer starts or after."""

from mtsac import cli


def main() -> None:
    cli.use_one_thread()
    from collectors import options

    parser = cli.parser("collectors.collect", __doc__)
    parser.add_argument("--connect", required=True, metavar="RUN_DIR", help=options.CONNECT_HELP)
    options.add_worker_options(parser)
    client = options.connect(parser.parse_args(), "collect")

    from collectors.chunks import Collector
    from collectors.worker import work_until_the_end

    work_until_the_end(client, Collector)


if __name__ == "__main__":
    cli.main(main)
