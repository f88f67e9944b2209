"""A table of paths. `formats` reads one file, `layout` is what the census settles, `loading` makes the
model's input, `rows` holds the table, and `listing` makes one from files that come without."""
