# From the checkout: docker build --platform linux/amd64 --file cluster/Dockerfile --tag IMAGE .
# PyPI's torch bundles the CUDA 13 libraries, so the host needs only a driver, 580 or newer.
FROM python:3.14-slim-trixie

# g++: torch.compile and Triton. ssh and rsync: the autoscaler. wget: KubeRay's probes.
# Debian drops superseded versions, so pins here would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

# Dependencies first, so that a code change does not rebuild their large layer. The autoscaler needs the cloud clients.
WORKDIR /opt/capt-ray
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt \
        "boto3==1.*" "google-api-python-client==2.*"

COPY LICENSE README.md ./
COPY capt_ray capt_ray
COPY jobs jobs
RUN pip install --no-cache-dir --no-deps .

# `ray up` mounts the token with the owner it has on the host, so this must be the SSH user's id.
ARG UID=1000
RUN useradd --create-home --shell /bin/bash --uid "$UID" ray \
    && install --directory --owner ray --group ray --mode 700 /home/ray/.ray
USER $UID
WORKDIR /home/ray

# GKE mounts the driver under /usr/local/nvidia. Ray's default niceness of 15 lets other processes starve the workers.
ENV HOME=/home/ray \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_worker_niceness=0
CMD ["bash"]
