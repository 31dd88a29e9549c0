"""Serve a model for as long as a Ray job runs. Outside a job, it runs on this machine.

ray job submit --working-dir examples -- python job.py [MODEL]
"""

import sys
from concurrent.futures import ThreadPoolExecutor

from cluster import api

QUESTIONS = [f"What is the capital of {country}?" for country in ("France", "Japan", "Peru")]


def main(model: str | None = None) -> None:
    with api.start(model, settings={"decode.slots": 8}) as baton:
        # Requests that are sent together share batches.
        with ThreadPoolExecutor() as pool:
            for answer in pool.map(
                lambda text: baton.generate(text, max_tokens=16, temperature=0), QUESTIONS
            ):
                print(answer.text)

        for piece in baton.stream("Describe a relay race in one sentence.", max_tokens=40):
            print(piece, end="", flush=True)
        print()


if __name__ == "__main__":
    main(*sys.argv[1:])
