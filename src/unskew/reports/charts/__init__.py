"""The charts on the pages, as SVG."""
