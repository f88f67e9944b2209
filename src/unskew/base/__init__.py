"""What every other package needs: files, settings, random streams and wording."""
