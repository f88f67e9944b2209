"""The methods: parts, presets, and the Flower strategies that run them."""
