"""What dates and times can mean beyond their form: lengths of time, zones, centuries and stand-ins."""
