"""`python -m fastdeploy` with the same arguments, but without its log line for every batch."""

import importlib
import logging


def main() -> None:
    logging.disable(logging.INFO)
    # Importing the package reads the command line, and with --loop or --rest never returns.
    importlib.import_module("fastdeploy")
    # With neither, this creates the databases.
    importlib.import_module("fastdeploy._utils")


if __name__ == "__main__":
    main()
