"""Time tensorbind and its peers in turns, and write the figures as JSON."""

import argparse
import pkgutil
import sys
from pathlib import Path

from scripts.benchmarks import publish, results, suites, worker
from scripts.benchmarks.measure import REHEARSAL


def main() -> int:
    known = sorted((module.name for module in pkgutil.iter_modules(suites.__path__)), key=results.rank)
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of: {', '.join(known)}")
    parser.add_argument("--gpu", action="store_true", help="with no SUITE, run the GPU's and not the CPU's")
    parser.add_argument("--output", type=Path, default=Path("bench.json"), help="default: bench.json")
    parser.add_argument("--publish", action="store_true", help="also put the figures in docs/")
    parser.add_argument("--publish-from", type=Path, metavar="JSON", help="publish an earlier run's output")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(known):
        parser.error(f"no suite is named {', '.join(sorted(unknown))}. Choose from: {', '.join(known)}")

    if arguments.publish_from:
        try:
            earlier = results.load(arguments.publish_from)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        publish.publish({name: earlier[name] for name in earlier if name in (arguments.suites or earlier)})
        return 0

    chosen = arguments.suites or [name for name in known if results.needs_gpu(name) == arguments.gpu]
    if REHEARSAL and (arguments.publish or not all(map(results.needs_gpu, chosen))):
        parser.error("on the mock CUDA libraries, only the GPU suites run, and they give no figures")
    if not REHEARSAL:
        results.save({}, arguments.output)
    failed = []
    for name in chosen:
        print(f"== {name}", flush=True)
        if not worker.run_apart(name, arguments.output):
            failed.append(name)

    if not REHEARSAL:
        measured = results.load(arguments.output)
        if arguments.publish:
            publish.publish({name: measured[name] for name in measured if name not in failed})
        targets = [figure for result in measured.values() for figure in result.figures if figure.target]
        print(f"{sum(one.met for one in targets)} of {len(targets)} targets met. See {arguments.output}.")
    if failed:
        print(f"These suites failed before their end: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
