"""The sum over rows: a typed `Query`, a site's `Share` of it, and the `Federation` that asks for it."""
