"""`ray job submit --runtime-env jobs/runtime-env.yaml -- python jobs/adapt.py CONFIG.yaml [NAME=VALUE ...]`"""

import sys

from capt_ray.cli import main

raise SystemExit(main(["adapt", *sys.argv[1:]]))
