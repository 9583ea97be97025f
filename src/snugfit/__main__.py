"""The command. Its imports take a while, and Ctrl-C may come during them."""

import signal
import sys


def main() -> None:
    try:
        from snugfit.cli import app

        app.main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
