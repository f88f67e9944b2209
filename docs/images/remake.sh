#!/bin/sh
# Remakes the pictures of reports. Run it from the repository's root; it needs Chromium.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
PATH=$PWD/.venv/bin:$PATH
sandbox=$([ "$(id -u)" = 0 ] && echo --no-sandbox || true)

picture() {  # of the top of a folder's report: folder, height, name
    chromium --headless --disable-gpu --disable-background-networking --disable-component-update $sandbox \
        --user-data-dir="$work/profile" --hide-scrollbars --blink-settings=preferredColorScheme=1 \
        --force-device-scale-factor=1.5 --window-size="1080,$2" --screenshot="$work/top.png" "$1/report.html"
    python -c 'import sys; from PIL import Image
Image.open(sys.argv[1]).convert("RGB").quantize(256, Image.Quantize.FASTOCTREE).save(sys.argv[2], optimize=True)' \
        "$work/top.png" "docs/images/$3.png"
}

# The walk-through's first three steps.
sed '/^## 4/q' docs/first-run.md | awk '/^```$/ { on = 0 } on; /^```sh$/ { on = 1 }' | (cd "$work" && sh -e)
picture "$work/runs/trial" 1860 report

unskew compare examples/digits.toml --methods fedavg,scaffold,stratify,auto --seeds 3 --out "$work/digits"
picture "$work/digits" 1030 compare
