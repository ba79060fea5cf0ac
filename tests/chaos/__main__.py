import sys
from argparse import ArgumentParser
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from .run import run

parser = ArgumentParser("python -m tests.chaos", description="Each order also has a checkout.")
parser.add_argument("orders", type=int, nargs="?", default=20_000)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
if options.orders < 1:
    parser.error("orders must be 1 or more")

began = monotonic()
with TemporaryDirectory() as folder:
    problems, counts = run(options.orders, Path(folder), options.seed, partial(print, flush=True))
for name, count in sorted(counts.items()):
    print(f"{count:8,}  {name}")
print(*problems[:50], f"{len(problems)} problems, in {monotonic() - began:.0f} s.", sep="\n")
sys.exit(bool(problems))
