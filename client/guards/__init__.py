"""What decides whether something may leave a site, and in what form. `Site.guards` has them in order."""
