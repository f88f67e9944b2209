"""What the server does in a round of each loop, and how updates reach it."""
