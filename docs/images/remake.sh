#!/bin/sh
# Remakes compare.png: the top of a comparison's report. Run it from the repository's root; it needs Chromium.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

.venv/bin/unskew compare examples/digits.toml --methods fedavg,scaffold,stratify,auto --seeds 3 --out "$work/digits"
sandbox=$([ "$(id -u)" = 0 ] && echo --no-sandbox || true)
chromium --headless --disable-gpu --disable-background-networking --disable-component-update $sandbox \
    --user-data-dir="$work/profile" --hide-scrollbars --blink-settings=preferredColorScheme=1 \
    --force-device-scale-factor=1.5 --window-size=1080,1030 --screenshot="$work/top.png" "$work/digits/report.html"
.venv/bin/python -c 'import sys; from PIL import Image
Image.open(sys.argv[1]).convert("RGB").quantize(256, Image.Quantize.FASTOCTREE).save(sys.argv[2], optimize=True)' \
    "$work/top.png" docs/images/compare.png
