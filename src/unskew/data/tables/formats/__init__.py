"""The cells of each kind of table file, before anything is made of them."""
