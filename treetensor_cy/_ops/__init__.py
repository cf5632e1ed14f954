"""The executor, and the procedure for each action of the table."""
