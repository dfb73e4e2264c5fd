"""For each number of tasks on standard input, prints the seconds that HyperQueue takes to run them.

Its server and a worker with the given cores run in this process, which is its fastest set-up.
"""

import sys
import time
from pathlib import Path

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig


def main(folder: Path, cores: int) -> None:
    clock = folder / "clock"
    with LocalCluster(str(folder), WorkerConfig(cores=cores)) as cluster:
        client = cluster.client()
        for line in sys.stdin:
            job = Job()
            tasks = [job.program(["/bin/true"], stdout=None, stderr=None) for _ in range(int(line))]
            # The client notices the end only once a second, so a last task notes the time.
            job.program(["/bin/date", "+%s.%N"], stdout=str(clock), stderr=None, deps=tasks)
            began = time.time()
            if not client.wait_for_jobs([client.submit(job)]):
                sys.exit("a task failed")
            print(float(clock.read_text()) - began, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
