"""What keeps an exact figure from showing a person: blind counts, withheld cells, earlier releases."""
