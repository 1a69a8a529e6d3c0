"""Judge many random programs against the plain QNode. Exits with 1 if any is wrong or crashes."""

import argparse
import itertools
import multiprocessing
import os
import textwrap
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch

from tests.habits.generator import DIALECTS, dialect_of, first_with_a_reference
from tests.habits.verdicts import OUTCOMES, judge

torch.set_num_threads(1)


def judge_seed(seed):
    script, verdict = first_with_a_reference(seed, judge)
    data, weights = script.judged
    arguments = f"x: {script.data_library} {data.dtype}, w: {script.weight_library} {weights.dtype}"
    return verdict, f"# {arguments}\n{script.body}"


def judge_seeds(seeds, processes):
    if processes == 1:
        yield from map(judge_seed, seeds)
        return
    os.environ.update(NUMBA_NUM_THREADS="1", OMP_NUM_THREADS="1")
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(judge_seed, seeds, chunksize=10)


def print_table(title, counts, columns):
    print(f"\n{title:<10}" + "".join(f"{column:>{len(column) + 4}}" for column in columns))
    for dialect in (*DIALECTS, "all"):
        print(
            f"{dialect:<10}" + "".join(f"{counts[dialect, column]:>{len(column) + 4}}" for column in columns)
        )


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.habits", description=__doc__)
    parser.add_argument("--programs", type=int, default=200, help="how many to judge")
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="the seed to count from")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--dialect", nargs="+", choices=DIALECTS, default=DIALECTS, help="skip other seeds")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one whole script and its verdict")
    parser.add_argument("--slow", action="store_true", help="also list the programs that were not traced")
    options = parser.parse_args()
    if options.show is not None:
        script, verdict = first_with_a_reference(options.show, judge)
        print(script.source)
        print(textwrap.indent(f"{verdict.outcome} ({verdict.tracing})\n{verdict.detail}", "# "))
        return 0

    wanted = (seed for seed in itertools.count(options.first) if dialect_of(seed) in options.dialect)
    seeds = list(itertools.islice(wanted, options.programs))
    outcomes, tracings, seeds_by_outcome = Counter(), Counter(), {outcome: [] for outcome in OUTCOMES}
    for seed, (verdict, body) in zip(seeds, judge_seeds(seeds, options.processes), strict=True):
        dialect = dialect_of(seed)
        outcomes.update((row, verdict.outcome) for row in (dialect, "all"))
        tracings.update((row, verdict.tracing) for row in (dialect, "all"))
        seeds_by_outcome[verdict.outcome].append(seed)
        if verdict.outcome != "right" or (options.slow and verdict.tracing != "traced"):
            print(f"--- seed {seed}, {dialect}: {verdict.outcome} ({verdict.tracing})")
            print(textwrap.indent(body, "    "), verdict.detail, sep="\n", flush=True)

    print_table("outcome", outcomes, OUTCOMES)
    print_table("tracing", tracings, sorted({tracing for _, tracing in tracings}))
    print()
    for outcome in OUTCOMES[1:]:
        print(f"{outcome}:", *seeds_by_outcome[outcome] or ["none"])
    return int(bool(seeds_by_outcome["crashed"] or seeds_by_outcome["WRONG"]))
