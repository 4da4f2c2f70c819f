"""`ray job submit --runtime-env jobs/runtime-env.yaml -- python jobs/benchmark.py @jobs/benchmark.args [OPTION ...]`"""

from benchmarks.scoring import main

main()
