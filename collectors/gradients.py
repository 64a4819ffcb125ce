"""Push gradients to a live A3C run. Any number may join, before the trainer starts or after."""

from mtsac import cli


def main() -> None:
    cli.use_one_thread()
    from collectors import options

    arguments = options.parse("gradients", __doc__)
    client = options.connect(arguments, "gradients")

    from collectors.segments import GradientWorker
    from collectors.worker import work_until_the_end

    work_until_the_end(client, GradientWorker, arguments.nice)


if __name__ == "__main__":
    cli.main(main)
