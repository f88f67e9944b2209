"""A whole federation on one machine: dealing data to simulated sites, attackers, and the run."""
