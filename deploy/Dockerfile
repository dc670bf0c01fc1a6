# llama-server on Lockstep. docs/guide/deployment.md says how to build and run it.

FROM nvidia/cuda:12.8.1-devel-ubuntu24.04 AS lockstep
RUN apt-get update && apt-get install -y --no-install-recommends cmake ninja-build libjson-c-dev libssl-dev
# A build sees no GPU, so it cannot choose for itself. All cards take several times as long to build as one.
ARG ARCHITECTURES=all
COPY . /source
RUN cmake -S /source -B /build -G Ninja -DCMAKE_CUDA_COMPILER=/usr/local/cuda/bin/nvcc \
        -DLOCKSTEP_CUDA_ARCHITECTURES="$ARCHITECTURES" \
    && cmake --build /build --target ggml-lockstep lockstep \
    && cmake --install /build --prefix /opt/lockstep

FROM condaforge/miniforge3 AS llama
RUN CONDA_OVERRIDE_CUDA="" conda create -y -p /opt/llama llama.cpp=9222

FROM ubuntu:24.04
COPY --from=llama /opt/llama /opt/llama
COPY --from=lockstep /opt/lockstep /opt/lockstep
ENV PATH=/opt/lockstep/bin:$PATH \
    LOCKSTEP_HOST=/opt/llama \
    LLAMA_ARG_HOST=127.0.0.1 \
    LLAMA_CACHE=/tmp/llama \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65534:65534
ENTRYPOINT ["lockstep", "run", "--strict", "--", "llama-server"]
