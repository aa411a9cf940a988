# From the repository's root: docker build -f deploy/Dockerfile -t tensorferry .
FROM golang:1.26-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends libzmq3-dev
WORKDIR /src
COPY . .
RUN make program

# No CUDA image is needed: the NVIDIA container runtime mounts the driver.
FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends libzmq5 \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -m 1777 /run/tensorferry
COPY --from=build /src/bin/tensorferry /usr/local/bin/
ENV TENSORFERRY_DIR=/run/tensorferry
# Without the first, that runtime mounts nothing. `docker run --gpus` and Kubernetes override it.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000
ENTRYPOINT ["tensorferry"]
CMD ["up"]
