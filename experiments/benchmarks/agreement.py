"""Every full-batch solver's first steps, from memory, disk, three devices and two processes."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import gmm_jax as gj
from experiments.benchmarks.harness import Options, clusters, show
from experiments.real_data import SOLVERS

# Past the size at which a file is streamed, and no multiple of two or three.
ROWS, DIMS, K = 4_300_001, 8, 3


def _steps(x: Any, solvers: list[str]) -> dict[str, list[float]]:
    settings: Any = {"init": "random-rows", "max_passes": 20, "tol": 0}
    return {s: gj.fit(x, K, solver=s, **settings).trace.objective.tolist() for s in solvers}


def _elsewhere(job: dict[str, Any], processes: int = 1, devices: int = 1) -> dict[str, list[float]]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    places = [[address, processes, i] if processes > 1 else [] for i in range(processes)]
    running = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, json.dumps(job | {"place": place})],
            env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
        )
        for place in places
    ]
    outputs = [process.communicate()[0] for process in running]
    return json.loads(outputs[-1].splitlines()[-1])


def agreement(options: Options) -> None:
    def rows() -> Iterator[dict[str, Any]]:
        x = clusters(4001 if options.quick else ROWS, DIMS, K, apart=0.7)[0]
        solvers = list(SOLVERS[:1] if options.quick else SOLVERS)
        expected = _steps(x, solvers)
        with tempfile.TemporaryDirectory() as folder:
            np.save(path := Path(folder) / "rows.npy", x)
            job = {"path": str(path), "solvers": solvers}
            found = {
                "streamed": _steps(path, solvers),
                "three devices": _elsewhere(job, devices=3),
                "two processes": _elsewhere(job, processes=2),
            }
        for solver, steps in expected.items():
            gaps = {
                way: np.abs(np.subtract(got[solver], steps)).max() for way, got in found.items()
            }
            yield {"solver": solver} | {way: f"{gap:.0e}" for way, gap in gaps.items()}

    show("The largest difference from memory in the objective a row, start included", rows())


if __name__ == "__main__":
    task = json.loads(sys.argv[1])
    if task["place"]:
        gj.join(*task["place"])
    print(f"\n{json.dumps(_steps(task['path'], task['solvers']))}")
