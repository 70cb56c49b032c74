"""Reading rows from files, `datasets` sets and Python sequences."""
