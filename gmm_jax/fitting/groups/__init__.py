"""One mixture for each group of a table's rows."""
