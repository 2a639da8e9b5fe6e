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
    # A late import would count against a memory cap, in a cold start but not in a warm one.
    from trials import preload, train  # noqa: F401

    train.run(config, place)


if __name__ == "__main__":
    run_to_exit(main)
