import os
import sys

from trials.arguments import parse
from trials.rendezvous import Place
from trials.report import run_to_exit


def main() -> None:
    place = Place.from_environment()
    config = parse(sys.argv[1:], place.world_size)
    # DeepSpeed picks its accelerator as it is imported, and prefers any GPU that it can see.
    os.environ["DS_ACCELERATOR"] = config.device
    from trials import train

    train.run(config, place)


if __name__ == "__main__":
    run_to_exit(main)
