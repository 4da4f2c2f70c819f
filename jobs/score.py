"""`ray job submit --runtime-env jobs/runtime-env.yaml -- python jobs/score.py CONFIG.yaml [NAME=VALUE ...]`"""

import sys

from capt_ray.cli import main

raise SystemExit(main(["score", *sys.argv[1:]]))
