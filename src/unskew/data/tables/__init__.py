"""From a CSV file, a workbook or a data frame to columns of numbers and categories."""
