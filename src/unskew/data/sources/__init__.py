"""Where a site keeps its tables, beyond single files of text: its data file, databases and folders."""
