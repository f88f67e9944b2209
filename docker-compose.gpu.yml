# The same federation on NVIDIA GPUs; needs the NVIDIA Container Toolkit.
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
x-gpu: &gpu
  image: unskew:cuda
  # So that a party stops, and does not go on with the CPU, if it cannot use the GPU.
  environment: {UNSKEW_DEVICE: cuda}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  folders:
    image: unskew:cuda
    build:
      args: {VARIANT: cuda, CUDA_INDEX: null}
  prepare:
    image: unskew:cuda
  results:
    image: unskew:cuda
  server: *gpu
  site-0: *gpu
  site-1: *gpu
  site-2: *gpu
  site-3: *gpu
  site-4: *gpu
  site-5: *gpu
  site-6: *gpu
  site-7: *gpu
  site-8: *gpu
  site-9: *gpu
