"""How a site reaches the server, and its record of what it sent."""
