"""Steps between a file's cells and a table's rows: renames, recodes, derived columns and cohorts."""
