name: containers

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  stack:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      UNSKEW_METHOD: stratify
    steps:
      - uses: actions/checkout@v4
      - name: Build the image and run the federation
        run: docker compose up
      # `up` succeeds even when a container fails.
      - name: Check that every container ended well
        run: |
          docker compose ps --all --format json |
            jq --exit-status --slurp 'flatten | length > 0 and all(.State == "exited" and .ExitCode == 0)'
      - name: Check that the model learnt
        run: jq --exit-status '.accuracy > 0.9' results/stratify/result.json
      - name: Check that the image does not run as root
        run: test "$(docker run --rm --entrypoint id unskew:cpu -u)" = 1000
      - uses: actions/upload-artifact@v4
        with:
          name: report
          path: results/stratify/report.html

  cuda-image:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    if: github.event_name != 'pull_request'
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the CUDA libraries
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - name: Build
        run: docker compose -f docker-compose.yml -f docker-compose.gpu.yml build
      # The runner has no GPU, so this checks only which torch is inside.
      - name: Check that torch is a CUDA build
        run: docker run --rm --entrypoint python unskew:cuda -c 'import torch; assert torch.version.cuda'
