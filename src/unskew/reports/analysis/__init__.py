"""The page, tables and figures of an analysis."""
