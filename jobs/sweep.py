"""`ray job submit --runtime-env jobs/runtime-env.yaml -- python jobs/sweep.py CONFIG.yaml [NAME=VALUE ...]`"""

import sys

from capt_ray.cli import main

raise SystemExit(main(["sweep", *sys.argv[1:]]))
