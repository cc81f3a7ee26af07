"""The data sets, and the queries that are drawn from them."""
