# Run from the repository root:
#   docker build -f docker/Dockerfile -t slideaug:cpu .
#   docker build -f docker/Dockerfile -t slideaug:cuda --build-arg PRESET=cuda .
# Both presets use the same base image: the CUDA libraries come from PyTorch's wheel and the driver from the host.
FROM debian:bookworm-slim AS build
ARG PRESET=cpu
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3-pip
WORKDIR /src
COPY . .
RUN docker/build "$PRESET" /opt/slideaug

FROM debian:bookworm-slim
RUN useradd --uid 10001 --user-group --create-home slideaug
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /opt/slideaug /opt/slideaug
ENV PATH=/opt/slideaug/bin:/usr/bin:/bin
ENV SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
# GKE mounts the driver's libraries here and does not add them to the linker's cache.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
EXPOSE 50051 50052 9464
ENTRYPOINT ["slideaug"]
CMD ["--help"]
