# From the repository's root: docker build -f k8s/Dockerfile -t resnet-trainer .
# CUDA comes from the gpu extra, and the driver from the node. EXTRAS= builds an image for CPUs.
FROM python:3.14-slim
ARG EXTRAS=[gpu,s3]
COPY constraints.txt pyproject.toml setup.py README.md /source/
COPY configs /source/configs
COPY pipeline /source/pipeline
COPY trainer /source/trainer
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source${EXTRAS}" && rm -r /source
ENV PYTHONUNBUFFERED=1 NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Where GKE mounts the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=${PATH}:/usr/local/nvidia/bin
USER 10001:10001
WORKDIR /tmp
ENTRYPOINT ["python", "-m", "trainer.main"]
