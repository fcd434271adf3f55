"""python -m benchmarks NAME [--json]"""

from __future__ import annotations

import argparse
import json

import torch

from benchmarks import acting, dreamerv3, tdmpc2, video
from benchmarks.timing import measure
from wmaudit.core.runtime import Runtime
from wmaudit.core.spec import Spec

CONTESTS = {
    "tdmpc2-decision": tdmpc2.decision,
    "planet-decision": acting.planet_decision,
    "dreamerv3-decision": acting.dreamerv3_decision,
    "dreamerv3-fit-step": dreamerv3.fit_step,
    "video-query": video.query,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("name", choices=CONTESTS)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16"])
    parser.add_argument("--compile", action="store_true", default=None)
    args = parser.parse_args()
    torch.manual_seed(0)
    runtime = Runtime.choose(Spec(device=args.device, dtype=args.dtype, compile=args.compile))
    found = measure(CONTESTS[args.name](runtime), runtime, args.turns)
    if args.json:
        print(json.dumps(found))
        return
    ours, baseline, limit = found.values()
    print(
        f"{args.name} on {', '.join(runtime.facts().values())}: {1000 * ours:.1f} ms, "
        f"{baseline / ours:.1f}x faster than the baseline, {ours / limit:.1f}x the limit"
    )


if __name__ == "__main__":
    main()
