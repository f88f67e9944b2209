# A site that trains on an NVIDIA GPU; needs the NVIDIA Container Toolkit.
#   docker compose -f docker-compose.site.yml -f docker/site-gpu.yml up
# It goes with docker-compose.standing-site.yml in the same way.
services:
  site:
    image: unskew:cuda
    build:
      args: {VARIANT: cuda, CUDA_INDEX: null}
    # So that it stops, and does not go on with the CPU, if it cannot use the GPU.
    environment: {UNSKEW_DEVICE: cuda}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
