"""Push gradients to a live A3C run. Any number may join, before the trainer starts or after."""

from mtsac import cli


def main() -> None:
    cli.use_one_thread()
    from collectors.options import connect_from_command_line

    client = connect_from_command_line("gradients", __doc__)

    from collectors.segments import GradientWorker
    from collectors.worker import work_until_the_end

    work_until_the_end(client, GradientWorker)


if __name__ == "__main__":
    cli.main(main)
