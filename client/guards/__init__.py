"""What decides whether something may leave a site, and in what form. `order.py` lists them."""
