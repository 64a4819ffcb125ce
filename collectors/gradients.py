"""Push gradients to a live A3C run. Any number may join, before the trainer starts or after."""

from mtsac.cli import common


def main() -> None:
    common.use_one_thread()
    from collectors import options

    options.run_command("gradients", __doc__)


if __name__ == "__main__":
    common.main(main)
