"""`unskew audit`: it simulates a job, and tries to rebuild its rows from what the server and a site get."""
