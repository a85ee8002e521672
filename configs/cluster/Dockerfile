# From the root of a checkout: docker build -f configs/cluster/Dockerfile -t IMAGE .
# BASE may have any Ray that Shardwork supports, and the image keeps it.
# Its CUDA matches that of the pinned torch, for which GPU nodes need NVIDIA driver 580.
# For Anyscale, add: --build-arg BASE=anyscale/ray:2.61.0-py311-cu130
ARG BASE=rayproject/ray:2.61.0-py311-cu130
FROM ${BASE}

COPY --chown=ray pyproject.toml README.md constraints.txt /tmp/shardwork/
COPY --chown=ray shardwork /tmp/shardwork/shardwork
COPY --chown=ray jobs /tmp/shardwork/jobs
COPY --chown=ray inference /tmp/shardwork/inference
COPY --chown=ray connectors /tmp/shardwork/connectors
ARG EXTRAS=torch,s3,gcs
RUN sed -i '/^ray==/d' /tmp/shardwork/constraints.txt \
    && python -c 'import ray; print(f"ray=={ray.__version__}")' >> /tmp/shardwork/constraints.txt \
    && pip install --no-cache-dir --constraint /tmp/shardwork/constraints.txt "/tmp/shardwork[${EXTRAS}]"

# For a class of your own, build on this image and copy its module into /app.
ENV PYTHONPATH=/app
