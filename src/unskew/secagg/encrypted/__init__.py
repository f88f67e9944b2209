"""The sums that the server cannot open: CKKS, and the tokens that stand for names in them."""
