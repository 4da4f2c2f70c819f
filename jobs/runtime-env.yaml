# Uploads the code, the benchmarks and the job configs, and no other file in the checkout.
working_dir: .
excludes:
  - "/[!.]*"  # "/*" would match the working directory itself
  - "/.?*"
  - "!/capt_ray"
  - "!/capt_ray/**"
  - "!/benchmarks"
  - "!/benchmarks/**"
  - "!/jobs"
  - "!/jobs/**"
  - "__pycache__"
# These reduce the startup time of every actor and every training run.
worker_process_setup_hook: capt_ray.startup.collect_garbage_rarely
env_vars:
  RAY_TRAIN_HEALTH_CHECK_INTERVAL_S: "0.25"
  RAY_TRAIN_ENABLE_PREEMPTION_WATCHER: "0"  # a pre-empted run restarts from its checkpoint without a notice
