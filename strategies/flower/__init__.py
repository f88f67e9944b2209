"""The server's step on the replies of stock Flower apps. `unskew.flower` has the strategies themselves."""
