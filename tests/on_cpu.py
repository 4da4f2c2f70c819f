"""The worker setup hook of test_gpu_scheduling.py. Every Ray worker runs it, so it imports as little as it can."""

import os


def keep_models_on_the_cpu():
    from capt_ray.engine import hardware

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    detect_hardware = hardware.detect_hardware
    hardware.detect_hardware = lambda options, gpu_count: detect_hardware(options, 0)
