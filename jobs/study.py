"""`ray job submit --runtime-env jobs/runtime-env.yaml -- python jobs/study.py CONFIG.yaml [NAME=VALUE ...]`"""

import sys

from capt_ray.cli import main

raise SystemExit(main(["study", *sys.argv[1:]]))
