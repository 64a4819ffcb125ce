"""Push gradients to a live A3C run. Any number may join, before the trainer starts or after."""

from mtsac import cli


def main() -> None:
    cli.use_one_thread()
    from collectors import options

    options.run_command("gradients", __doc__)


if __name__ == "__main__":
    cli.main(main)
