import os
import sys
from pathlib import Path

if __name__ == "__main__":
    # `python -m` puts the current folder first, where a user's router.py or workers.py would shadow ours.
    if sys.path[0] == os.getcwd():
        sys.path[0] = str(Path(__file__).resolve().parents[1])

    from cluster.cli import main

    main()
